//! The connections to a job's workers.

pub(crate) mod checks;
pub(crate) mod dial;
mod files;
pub(crate) mod keeper;
mod orphans;
pub(crate) mod wording;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use coord_transport::{Keys, Role};
use futures_util::future::join_all;

use crate::folder::{ClusterRecord, JobFolder};
use crate::hosts::Host;
use crate::placement::{self, Member, Wishes};
use dial::{Dialer, Held, START_GRACE, Unanswered};
pub(crate) use files::RemoteFiles;
pub use orphans::dismiss_orphans;

/// Where a job is to run.
pub struct Site {
    pub hosts: Vec<Host>,
    /// The file that lists them, which is watched for changes. `None` for a launch's own worker.
    pub hosts_file: Option<PathBuf>,
    pub keys_folder: PathBuf,
    pub wishes: Wishes,
}

/// Workers that are held for one job, and the ranks that they are to run.
pub struct Cluster {
    pub(crate) site: Site,
    pub(crate) dialer: Dialer,
    pub(crate) record: ClusterRecord,
    /// For each host. `None` for one that was lost while the job ran, and is still away.
    pub(crate) held: Vec<Option<Held>>,
    pub(crate) members: Vec<Member>,
}

impl Cluster {
    pub async fn attach(site: Site, folder: &JobFolder) -> Result<Self> {
        let record = folder.cluster_record(site.hosts_file.is_none())?;
        let dialer = Dialer::new(&site.keys_folder, record.job.clone(), folder)?;
        let described =
            join_all(site.hosts.iter().map(|host| dialer.describe(host, START_GRACE))).await;
        let any_answered = described.iter().any(Result::is_ok);
        let described = site.hosts.iter().zip(described).map(|(host, result)| match result {
            Err(error)
                if any_answered && error.is::<Unanswered>() && record.may_have_ranks(host) =>
            {
                tracing::warn!("{host}: {error:#}. The job goes on without it, until it answers");
                Ok(None)
            }
            other => other.map(Some),
        });
        let mut described = all_or_every_failure(&site.hosts, described)?;
        let answered = described.iter_mut().enumerate();
        dialer
            .checks
            .run(answered.filter_map(|(index, it)| Some((index, it.as_mut()?))).collect())
            .await;

        let answered =
            described.iter().enumerate().filter_map(|(index, it)| Some((index, it.as_ref()?)));
        let (indices, offers): (Vec<_>, Vec<_>) =
            answered.map(|(index, it)| (index, (&site.hosts[index], &it.inventory))).unzip();
        let mut members = placement::place(&offers, site.wishes)?;
        members.iter_mut().for_each(|member| member.host = indices[member.host]);

        let holds =
            described.into_iter().enumerate().map(async |(index, described)| match described {
                Some(described) => dialer.hold(index, described).await.map(Some),
                None => Ok(None),
            });
        let held = all_or_every_failure(&site.hosts, join_all(holds).await)?;
        Ok(Self { site, dialer, record, held, members })
    }

    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// Whether every host has answered.
    pub fn is_whole(&self) -> bool {
        self.held.iter().all(Option::is_some)
    }
}

/// Whether the coordinator's value of a variable is one of NCCL's, and meant for every rank.
pub fn is_shared_nccl_variable(name: &str) -> bool {
    // These two name one host or one communicator.
    name.starts_with("NCCL_") && !["NCCL_HOSTID", "NCCL_COMM_ID"].contains(&name)
}

impl Dialer {
    pub(crate) fn new(
        keys_folder: &std::path::Path,
        job: String,
        folder: &JobFolder,
    ) -> Result<Self> {
        let place = std::path::absolute(folder.path())?;
        Ok(Self {
            keys: Keys::load(keys_folder, Role::Coordinator)?,
            job,
            owner: format!("the job in {} on {}", place.display(), coord_os::user::host_name()),
            launch: uuid::Uuid::new_v4().to_string(),
            checks: Default::default(),
        })
    }
}

/// Reports every host that fails, so that all can be mended in one go.
pub(crate) fn all_or_every_failure<T>(
    hosts: &[Host],
    results: impl IntoIterator<Item = Result<T>>,
) -> Result<Vec<T>> {
    let (mut values, mut failures) = (vec![], vec![]);
    for (host, result) in hosts.iter().zip(results) {
        match result {
            Ok(value) => values.push(value),
            Err(error) => failures.push(format!("{host}: {error:#}")),
        }
    }
    ensure!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(values)
}
