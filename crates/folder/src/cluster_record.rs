//! `cluster.json`: where the job's ranks may be running, for whoever comes after the coordinator.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{Damaged, JobFolder, LOCK_FILE, read_versioned, with_remedy};

pub const RECORD_FILE: &str = "cluster.json";
/// Version 2 says in which folder it was written.
const FORMAT_VERSION: u32 = 2;
/// The file is touched more often than this while its coordinator lives.
const TOUCH_MARGIN: Duration = Duration::from_secs(30);

/// A host's name and port.
pub type Address = (String, u16);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct ClusterRecord {
    format_version: u32,
    /// Names the job to its workers.
    pub job: String,
    pub keys_folder: PathBuf,
    pub generation: u64,
    pub oldest_valid_generation: u64,
    /// The generation and the step of the sharded state that that generation began with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rewound_to: Option<[u64; 2]>,
    /// The host and slot of each rank of that generation.
    #[serde(rename = "seats")]
    pub ranks: Vec<(Address, u32)>,
    /// Those that may have ranks of the job, or a checkpoint that is not yet collected.
    pub hosts: BTreeSet<Address>,
    /// How long after the coordinator's end they may train on.
    pub lease_seconds: u64,
    /// `None` in version 1.
    written_in: Option<FolderId>,
    /// The folder is a copy, and `job` is still the original's name.
    #[serde(default)]
    is_copy: bool,
    #[serde(skip)]
    age: Duration,
}

/// A copy of a folder has another inode, and one that was renamed has the same.
#[derive(Clone, Serialize, Deserialize)]
struct FolderId {
    /// Only to be shown and looked at, so what is not Unicode is replaced.
    path: String,
    device: u64,
    inode: u64,
}

/// How a folder relates to the one in which its record was written.
enum Relation {
    Same,
    Copy,
    /// A move to another disk looks like a copy whose original is out of sight.
    Unknown,
}

fn identity(folder: &Path) -> Option<(u64, u64)> {
    coord_os::files::identity(folder, &folder.metadata().ok()?).ok()
}

impl ClusterRecord {
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let remedy = "Run the job's `coord launch` again, which mends it and takes over any ranks that are left";
        Self::read_or_damaged(folder).map_err(|error| with_remedy(error, remedy))
    }

    fn read_or_damaged(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(RECORD_FILE);
        let age =
            path.metadata().and_then(|file| file.modified()).ok().and_then(|at| at.elapsed().ok());
        let record = read_versioned::<Self>(&path, FORMAT_VERSION)?;
        Ok(record.map(|record| Self { age: age.unwrap_or_default(), ..record }))
    }

    fn relation(&self, folder: &JobFolder) -> Relation {
        let Some(FolderId { path, device, inode }) = &self.written_in else {
            return Relation::Same;
        };
        let original = Path::new(path);
        let here = identity(&folder.path());
        let has_this_job = |it: Self| it.job == self.job;
        let is_elsewhere = identity(original) != here
            && Self::read(original).ok().flatten().is_some_and(has_this_job);
        if is_elsewhere || self.is_copy {
            Relation::Copy
        // Some network file systems number their inodes anew at each mount.
        } else if here.is_some_and(|(_, here)| here == *inode) || original == folder.full_path() {
            Relation::Same
        } else if here.is_some_and(|(here, _)| here == *device) {
            Relation::Copy
        } else {
            Relation::Unknown
        }
    }

    /// The folder whose ranks these are, unless that is `folder`.
    pub fn original(&self, folder: &JobFolder) -> Option<&str> {
        let written_in = self.written_in.as_ref();
        written_in.filter(|_| !matches!(self.relation(folder), Relation::Same)).map(|it| &*it.path)
    }

    /// The original, if `folder` is a copy that shares its lock, as `cp -al` makes one.
    pub(crate) fn linked_original(folder: &Path) -> Option<String> {
        let path = Self::read(folder).ok()??.written_in?.path;
        let original = Path::new(&path);
        let lock = |of: &Path| identity(&of.join(LOCK_FILE));
        let shares_lock = lock(folder).is_some() && lock(folder) == lock(original);
        (shares_lock && identity(original) != identity(folder)).then_some(path)
    }

    /// The job has no rank left on this host.
    pub fn note_stopped(&mut self, host: &Address, holds_checkpoint: bool) {
        if self.ranks.iter().any(|(address, _)| address == host) {
            self.ranks.clear();
        }
        if !holds_checkpoint {
            self.hosts.remove(host);
        }
    }

    /// One rank that has stopped stalls its whole generation.
    pub fn may_be_live(&self) -> bool {
        !self.ranks.is_empty()
            && self.ranks.iter().all(|(host, _)| self.hosts.contains(host))
            && self.age < Duration::from_secs(self.lease_seconds).saturating_add(TOUCH_MARGIN)
    }
}

impl JobFolder {
    /// The record for a launch to go on from. `is_local` is for one that starts its own worker.
    pub fn cluster_record(&self, is_local: bool) -> Result<ClusterRecord> {
        let new_name = || uuid::Uuid::new_v4().to_string();
        let named = |job| ClusterRecord { job, ..ClusterRecord::default() };
        // A folder in which nothing has trained gets a new name, since its recipe may yet change.
        let has_trained = self.recipe().is_ok_and(|recipe| recipe.is_some());
        let stored = match ClusterRecord::read_or_damaged(&self.path()) {
            Err(error) if error.is::<Damaged>() => {
                tracing::warn!("{error:#}. It is made again, from what the job's hosts hold");
                self.earlier_name().map(named)
            }
            other => other?.or_else(|| self.earlier_name().map(named)),
        };
        let Some(stored) = stored.filter(|_| has_trained) else { return Ok(named(new_name())) };
        Ok(match stored.relation(self) {
            Relation::Same => stored,
            // What the hosts hold may be the newest state of a job that has moved.
            Relation::Unknown if !stored.hosts.is_empty() => stored,
            // A local worker's state was copied with the folder, and is filed under the old name.
            Relation::Copy | Relation::Unknown => ClusterRecord {
                job: if is_local { stored.job } else { new_name() },
                is_copy: is_local,
                ranks: vec![],
                hosts: BTreeSet::new(),
                ..stored
            },
        })
    }

    pub fn write_cluster_record(&self, record: &ClusterRecord) -> Result<()> {
        let path = self.full_path().to_string_lossy().into_owned();
        let written_in =
            identity(&self.path()).map(|(device, inode)| FolderId { path, device, inode });
        let record = ClusterRecord { format_version: FORMAT_VERSION, written_in, ..record.clone() };
        self.keep_file(RECORD_FILE, serde_json::to_vec(&record)?)
    }

    /// The name in the record that this launch has written.
    pub(crate) fn written_name(&self) -> Option<String> {
        let kept = self.kept.lock().unwrap();
        serde_json::from_slice::<ClusterRecord>(kept.get(RECORD_FILE)?).ok().map(|it| it.job)
    }

    /// Shows that the coordinator is still renewing leases.
    pub fn touch_cluster_record(&self) {
        // Windows sets no time through a handle that only reads.
        let file = File::options().write(true).open(self.path().join(RECORD_FILE));
        let _ = file.and_then(|file| file.set_modified(SystemTime::now()));
    }
}
