//! Puts the driver together, from the launch and from what the job's folder holds.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use anyhow::{Result, ensure};
use coord_cluster::files::BlockReader;
use coord_cluster::hosts::{Host, HostsFile};
use coord_folder::checkpoints::Checkpoints;
use coord_folder::retention::{Pruner, Sizes};
use coord_folder::{ClusterRecord, Console, JobFolder, Upkeep};
use coord_job::{Job, Origin, Sharding, StallFreeClock, StateVersion};
use tokio::task::JoinSet;

use super::evaluations::comparable_losses;
use super::journal::Journal;
use super::rank_settings::RankSettings;
use super::soundness::Soundness;
use super::{Driver, Launch, Tolerance};
use crate::cluster::{Cluster, Listing};
use crate::machine::{Event, Machine, MemberId, Membership, Past, Rules};

impl<'a> Driver<'a> {
    pub(super) async fn start(
        job: &'a Job,
        launch: Launch,
        cluster: Cluster,
        folder: &'a JobFolder,
    ) -> Result<Self> {
        let Launch { initial_weights, companions, export, tolerance, sharding, .. } = launch;
        let Cluster { spec, mut record, pool, .. } = cluster;
        let supervision = tolerance.supervision;
        folder.check_job(job)?;
        let tokenizer_bytes = companions.iter().map(|(_, it)| it.len() as u64).sum();
        let sizes = Sizes::of(
            launch.parameters,
            launch.optimizer_bytes,
            tokenizer_bytes,
            export.format.precision,
        );
        let checkpoints = Checkpoints::new(folder, companions)?;
        checkpoints.check_none_is_foreign()?;
        // A large one takes minutes to check, and the workers' pings must be answered meanwhile.
        let checked = checkpoints.clone();
        let saved_step = tokio::task::spawn_blocking(move || checked.newest_whole()).await??;
        if let Some(step) = saved_step {
            check_resumable(job, &checkpoints, step)?;
        }
        let console = Console::open(folder.location());
        let step = saved_step.unwrap_or(0);
        let journal = Journal::open(
            folder,
            console.clone(),
            job,
            step,
            launch.tensorboard,
            launch.log_interval,
            export.card.first_weights.clone(),
        )?;

        let former = former_hosts(&record, &spec.hosts);
        let hosts = [&spec.hosts[..], &former].concat();
        let losses = comparable_losses(job, journal.evaluations.path())?;
        let evaluates_start = job.train && job.evaluation.as_ref().is_some_and(|it| it.on_start);
        let past = Past {
            membership: past_membership(&record, &hosts, journal.status.generation),
            may_be_live: record.may_be_live(),
            recorded_step: journal.metrics.last_step(),
            evaluated_step: journal.evaluations.last_step(),
            unevaluated_start: Some(job.recipe.first_step())
                .filter(|step| evaluates_start && !losses.contains_key(step)),
            saved_step,
            first_origin: first_origin(job, &checkpoints, !initial_weights.is_empty()),
        };
        let ranks = past.membership.ranks.clone();
        let may_be_live = past.may_be_live;
        record.keys_folder = std::path::absolute(&spec.keys_folder)?;
        record.lease_seconds = supervision.lease_with_margin().as_secs();
        record.ranks.retain(|_| may_be_live);
        let variables = std::env::vars_os().filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });

        let mut driver = Self {
            machine: Machine::new(rules(job, tolerance, sharding), past, hosts.len() as u32),
            clock: StallFreeClock::start(),
            job,
            pool,
            settings: RankSettings::new(job, supervision, spec.request.threads, variables),
            folder,
            upkeep: Upkeep::new(folder),
            console,
            journal,
            record,
            pruner: Pruner::new(launch.retention, checkpoints.clone(), sizes, job),
            is_short_of_space: false,
            soundness: Soundness::new(job),
            unproven_checkpoint: None,
            checkpoints,
            export,
            blocks: Arc::new(BlockReader::new(job, launch.dataset)),
            initial_weights,
            is_local: spec.hosts_file.is_none(),
            hosts_file: spec.hosts_file.and_then(|path| HostsFile::watch(path, &spec.hosts)),
            ranks,
            saved_step,
            announced: None,
            verified: saved_step,
            upload: None,
            tasks: JoinSet::new(),
        };
        driver.replay_losses(u64::MAX)?;
        driver.mark_best(losses);
        if job.train {
            driver.plan_space();
        }
        driver.watch_hosts(former)?;
        // Its id must be stored before a checkpoint that a host has kept is sealed with it.
        if let Some(recipe) = folder.recipe()? {
            folder.write_job(
                driver.checkpoints.identity(),
                &recipe,
                &driver.export.card.first_weights,
            )?;
        }
        driver.write_record()?;
        folder.announce_page();
        driver.journal.record_launch();
        if let Some(step) = saved_step.filter(|_| !may_be_live) {
            driver.announce_resume(step);
        }
        Ok(driver)
    }

    fn watch_hosts(&mut self, former: Vec<Host>) -> Result<()> {
        for index in 0..self.pool.hosts.len() {
            if let Some(link) = &self.pool.hosts[index].link {
                self.check_knows_task(link)?;
                self.adopt(index);
            } else {
                let reason = "it does not answer".into();
                self.handle(Event::HostDown { host: index as u32, reason, ranks_ended: false });
            }
            self.watch(index, Listing::Listed);
        }
        for host in former {
            let index = self.pool.add(host);
            self.watch(index, Listing::Former);
        }
        Ok(())
    }
}

/// Hosts that the job no longer lists, and that may have its ranks or its newest checkpoint.
fn former_hosts(record: &ClusterRecord, listed: &[Host]) -> Vec<Host> {
    let listed: HashSet<_> = listed.iter().map(Host::to_record).collect();
    record.hosts.iter().filter(|host| !listed.contains(host)).map(Host::recorded).collect()
}

/// `generation` is the one in the job's status, which is all that an older folder has.
fn past_membership(record: &ClusterRecord, hosts: &[Host], generation: u64) -> Membership {
    let index: HashMap<_, _> = hosts.iter().map(Host::to_record).zip(0..).collect();
    let member = |(host, slot): &(_, u32)| Some(MemberId { host: *index.get(host)?, slot: *slot });
    let mut ranks: Vec<_> = record.ranks.iter().filter_map(member).collect();
    ranks.sort_unstable();
    Membership {
        generation: record.generation.max(generation),
        oldest_valid: record.oldest_valid_generation,
        rewound_to: record.rewound_to.map(|[generation, step]| StateVersion { generation, step }),
        ranks,
    }
}

/// Where the state comes from if neither the folder nor any host has one.
fn first_origin(job: &Job, checkpoints: &Checkpoints, has_weights: bool) -> Result<Origin, String> {
    checkpoints.check_untrained().map_err(|error| format!("{error:#}"))?;
    match (has_weights, job.train) {
        _ if job.recipe.fork.is_some() => Err(
            "this job is a fork, and has no checkpoint left. Fork again, with another --output_dir".into(),
        ),
        (true, _) => Ok(Origin::Weights),
        (false, true) => Ok(Origin::Seed),
        (false, false) => Err(
            "there is no model to evaluate. Add --do_train, or --init_checkpoint, or name an --output_dir that has a checkpoint".into(),
        ),
    }
}

fn check_resumable(job: &Job, checkpoints: &Checkpoints, step: u64) -> Result<()> {
    ensure!(
        !job.train || step <= job.steps,
        "{} is past --num_train_steps {}. Raise that, or choose another --output_dir",
        checkpoints.path(step).display(),
        job.steps
    );
    Ok(())
}

fn rules(job: &Job, tolerance: Tolerance, sharding: Option<Sharding>) -> Rules {
    let mut secret = [0; 32];
    secret.chunks_mut(16).for_each(|half| half.copy_from_slice(uuid::Uuid::new_v4().as_bytes()));
    Rules {
        last_step: job.train.then_some(job.steps),
        checkpoint_interval: job.checkpoint_interval,
        evaluates: job.evaluation.is_some(),
        evaluation_interval: job.evaluation.as_ref().and_then(|evaluation| evaluation.interval),
        min_ranks: tolerance.min_ranks as usize,
        max_ranks: job.max_ranks(),
        sharding,
        supervision: tolerance.supervision,
        secret,
    }
}
