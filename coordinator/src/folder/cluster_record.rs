//! `cluster.json`: where the job's ranks may be running, for whoever comes after the coordinator.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Durability, JobFolder, read_versioned};
use crate::hosts::{Devices, Host};

pub(crate) const RECORD_FILE: &str = "cluster.json";
const FORMAT_VERSION: u32 = 1;
/// The file is touched more often than this while its coordinator lives.
const TOUCH_MARGIN: Duration = Duration::from_secs(30);

/// A host's name and port.
pub(crate) type Address = (String, u16);

pub(crate) fn address(host: &Host) -> Address {
    (host.name.clone(), host.port)
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ClusterRecord {
    format_version: u32,
    /// Names the job to its workers.
    pub job: String,
    pub keys_folder: PathBuf,
    pub generation: u64,
    pub oldest_valid_generation: u64,
    /// The host and slot of each rank of that generation.
    pub seats: Vec<(Address, u32)>,
    /// Those that may have ranks of the job, or a checkpoint that is not yet collected.
    pub hosts: BTreeSet<Address>,
    /// How long after the coordinator's end they may train on.
    pub lease_seconds: u64,
    #[serde(skip)]
    age: Duration,
}

impl ClusterRecord {
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(RECORD_FILE);
        let age =
            path.metadata().and_then(|file| file.modified()).ok().and_then(|at| at.elapsed().ok());
        let record = read_versioned::<Self>(&path, FORMAT_VERSION)?;
        Ok(record.map(|record| Self { age: age.unwrap_or_default(), ..record }))
    }

    pub fn hosts(&self) -> Vec<Host> {
        self.hosts
            .iter()
            .map(|(name, port)| Host { name: name.clone(), port: *port, devices: Devices::All })
            .collect()
    }

    pub fn may_have_ranks(&self, host: &Host) -> bool {
        self.hosts.contains(&address(host))
    }

    /// The job has no rank left on this host.
    pub fn note_stopped(&mut self, host: &Host, holds_checkpoint: bool) {
        let address = address(host);
        if self.seats.iter().any(|(seated, _)| *seated == address) {
            self.seats.clear();
        }
        if !holds_checkpoint {
            self.hosts.remove(&address);
        }
    }

    /// One rank that has stopped stalls its whole generation.
    pub fn may_be_live(&self) -> bool {
        !self.seats.is_empty()
            && self.seats.iter().all(|(host, _)| self.hosts.contains(host))
            && self.age < Duration::from_secs(self.lease_seconds).saturating_add(TOUCH_MARGIN)
    }
}

impl JobFolder {
    /// A folder in which nothing has trained gets a new id, since its recipe may yet change.
    pub(crate) fn cluster_record(&self) -> Result<ClusterRecord> {
        let stored = ClusterRecord::read(&self.path)?;
        let has_trained = self.recipe().is_ok_and(|recipe| recipe.is_some());
        Ok(stored.filter(|_| has_trained).unwrap_or_else(|| ClusterRecord {
            format_version: FORMAT_VERSION,
            job: uuid::Uuid::new_v4().to_string(),
            ..ClusterRecord::default()
        }))
    }

    pub(crate) fn write_cluster_record(&self, record: &ClusterRecord) -> Result<()> {
        self.replace_file(RECORD_FILE, &serde_json::to_vec(record)?, Durability::Synced)
    }

    /// Shows that the coordinator is still renewing leases.
    pub(crate) fn touch_cluster_record(&self) {
        let _ = File::open(self.path.join(RECORD_FILE))
            .and_then(|file| file.set_modified(SystemTime::now()));
    }
}
