//! Puts the driver together, from the launch and from what the job's folder holds.

use std::sync::Arc;

use anyhow::{Result, ensure};
use coord_job::{Job, StallFreeClock};
use tokio::task::JoinSet;

use super::blocks::Shards;
use super::fleet::Fleet;
use super::hosts_file::HostsFile;
use super::journal::Journal;
use super::soundness::Soundness;
use super::{Driver, Launch, Tolerance, past};
use crate::Cluster;
use crate::checkpoints::Checkpoints;
use crate::folder::{JobFolder, Upkeep};
use crate::machine::{Event, Machine, Past, Rules};
use crate::retention::Pruner;
use crate::retention::rules::Sizes;

impl<'a> Driver<'a> {
    pub(super) fn start(
        job: &'a Job,
        launch: Launch,
        cluster: Cluster,
        folder: &'a JobFolder,
    ) -> Result<Self> {
        let Launch {
            dataset,
            initial_weights,
            companions,
            tensorboard,
            log_interval,
            tolerance,
            retention,
            parameters,
            ..
        } = launch;
        let Cluster { site, dialer, mut record, held, members } = cluster;
        let supervision = tolerance.supervision;
        folder.check_job(job)?;
        let sizes = Sizes::of(parameters, companions.iter().map(|(_, it)| it.len() as u64).sum());
        let checkpoints = Checkpoints::new(folder, companions)?;
        checkpoints.check_none_is_foreign()?;
        let saved_step = checkpoints.newest_whole()?;
        if let Some(step) = saved_step {
            check_resumable(job, &checkpoints, step, !initial_weights.is_empty())?;
        }
        let journal =
            Journal::open(folder, job, saved_step.unwrap_or(0), tensorboard, log_interval)?;

        let former = past::former_hosts(&record, &site.hosts);
        let hosts = [&site.hosts[..], &former].concat();
        let past = Past {
            membership: past::membership(&record, &hosts, journal.generation()),
            may_be_live: record.may_be_live(),
            recorded_step: journal.metrics.last_step(),
            evaluated_step: journal.evaluations.last_step(),
            saved_step,
            first_origin: past::first_origin(job, &checkpoints, !initial_weights.is_empty()),
        };
        let (seats, may_be_live) = (past.membership.seats.clone(), past.may_be_live);
        record.keys_folder = std::path::absolute(&site.keys_folder)?;
        record.lease_seconds = supervision.lease_with_margin().as_secs();
        record.seats.retain(|_| may_be_live);
        let rules = rules(job, tolerance);

        let mut driver = Self {
            machine: Machine::new(rules, past, hosts.len() as u32),
            clock: StallFreeClock::start(),
            fleet: Fleet::new(job, supervision, site.wishes, dialer),
            folder,
            upkeep: Upkeep::new(folder),
            journal,
            record,
            pruner: Pruner::new(retention, checkpoints.clone(), sizes, job),
            is_short_of_room: false,
            soundness: Soundness::new(job),
            unproven_checkpoint: None,
            checkpoints,
            shards: Arc::new(Shards::new(job, dataset)),
            initial_weights,
            is_local: site.hosts_file.is_none(),
            hosts_file: site.hosts_file.and_then(|path| HostsFile::watch(path, &site.hosts)),
            beat_interval: supervision.beat_interval(),
            seats,
            saved_step,
            announced: None,
            verified: saved_step,
            upload: None,
            tasks: JoinSet::new(),
        };
        driver.replay_losses(u64::MAX)?;
        if job.train {
            driver.plan_room(job);
        }
        let mut members = members.into_iter().peekable();
        for (index, (host, held)) in site.hosts.into_iter().zip(held).enumerate() {
            if held.is_none() {
                let reason = "it does not answer".into();
                driver.handle(Some(Event::HostDown {
                    host: index as u32,
                    reason,
                    ranks_ended: false,
                }));
            }
            let own =
                std::iter::from_fn(|| members.next_if(|member| member.host == index)).collect();
            driver.fleet.add(host, held.map(|held| (held, own)))?;
        }
        former.into_iter().for_each(|host| driver.fleet.visit(host));
        // Its id must be stored before a checkpoint that a host has kept is sealed with it.
        if let Some(recipe) = folder.recipe()? {
            folder.write_job(driver.checkpoints.identity(), &recipe)?;
        }
        driver.write_record()?;
        folder.announce_page();
        saved_step
            .filter(|_| !may_be_live)
            .into_iter()
            .for_each(|step| driver.announce_resume(step));
        Ok(driver)
    }
}

fn check_resumable(
    job: &Job,
    checkpoints: &Checkpoints,
    step: u64,
    has_weights: bool,
) -> Result<()> {
    ensure!(
        !job.train || step <= job.steps,
        "{} is past --num_train_steps {}. Raise that, or choose another --output_dir",
        checkpoints.path(step).display(),
        job.steps
    );
    if has_weights {
        tracing::warn!(
            "--init_checkpoint is not read, since the job has a checkpoint of its own. To start from it, choose another --output_dir"
        );
    }
    Ok(())
}

fn rules(job: &Job, tolerance: Tolerance) -> Rules {
    let batch = if job.train { job.recipe.global_batch as usize } else { usize::MAX };
    let mut secret = [0; 32];
    secret.chunks_mut(16).for_each(|half| half.copy_from_slice(uuid::Uuid::new_v4().as_bytes()));
    Rules {
        last_step: job.train.then_some(job.steps),
        checkpoint_interval: job.checkpoint_interval,
        evaluates: job.evaluation.is_some(),
        evaluation_interval: job.evaluation.as_ref().and_then(|evaluation| evaluation.interval),
        min_ranks: tolerance.min_ranks as usize,
        max_ranks: job.recipe.data.shards.len().min(batch),
        supervision: tolerance.supervision,
        secret,
    }
}
