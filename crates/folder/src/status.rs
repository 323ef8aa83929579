//! `status.json`, and how `coord status` and `coord stop` reach a job through its folder.

use std::fmt;
use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use coord_job::{EventKind, GpuStats, JobEvent, OrRefuse, refuse};
use coord_os::files::{self, Durability};
use serde::{Deserialize, Serialize};

use crate::cluster_record::ClusterRecord;
use crate::live_page::secret_address;
pub use crate::pace::{Activity, Speed, TimeSpent};
pub use crate::presence::current_launch;
use crate::{
    EVENTS_FILE, JobFolder, JsonLog, LOCK_FILE, STATUS_FILE, STOP_FILE, read_versioned, with_remedy,
};

/// Version 2 adds the state `waiting`.
const FORMAT_VERSION: u32 = 2;
const OUTDATED_SECONDS: f64 = 15.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    Starting,
    Running,
    Waiting,
    Stopped,
    Finished,
    Failed,
}

impl State {
    pub fn is_under_way(self) -> bool {
        matches!(self, Self::Starting | Self::Running | Self::Waiting)
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub state: State,
    pub step: u64,
    pub last_step: u64,
    pub loss: Option<f64>,
    pub generation: u64,
    pub ranks: Vec<RankStatus>,
    /// Why the job failed.
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub diverged: Option<Diverged>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub best: Option<Best>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waiting_for: Option<String>,
    /// Only a job of `coord run` has this, and it has no steps.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restarts: Option<u32>,
    /// The address of the live page, while it is served.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page: Option<String>,
    /// Hosts of the job that have no rank in it now.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub idle_hosts: Vec<IdleHost>,
    /// These three are only there while a launch is under way, and the last two only while it gets on.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub activity: Option<Activity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub speed: Option<Speed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seconds_left: Option<f64>,
    /// Unix seconds by the coordinator's clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stepped_at: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub time_spent: Option<TimeSpent>,
    /// Of the estimates, which a launch renews every second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub updated_at: Option<f64>,
}

impl Status {
    /// For the status that a launch has left: the event of its coordinator's death, if it died.
    pub fn death(&self) -> Option<JobEvent> {
        let reason = format!("the coordinator died at step {}", self.step);
        let event =
            JobEvent { event: EventKind::CoordinatorLost, step: self.step, rank: None, reason };
        self.state.is_under_way().then_some(event)
    }

    /// A coordinator that is frozen, or whose disk is full, cannot say so. While it exports a model
    /// it is silent too, and rightly.
    fn unless_outdated(self) -> Self {
        let is_old =
            self.updated_at.is_some_and(|at| coord_telemetry::unix_time() > at + OUTDATED_SECONDS);
        match self.activity {
            Some(Activity::Training | Activity::Evaluating) if is_old => {
                Self { activity: Some(Activity::Unknown), speed: None, seconds_left: None, ..self }
            }
            _ => self,
        }
    }

    /// Drops what holds only while the job is under way.
    pub fn ended(self, state: State, error: Option<String>) -> Self {
        Self {
            state,
            error,
            waiting_for: None,
            page: None,
            activity: None,
            speed: None,
            seconds_left: None,
            ..self
        }
    }
}

/// The checkpoint with the lowest held-out loss.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Best {
    pub step: u64,
    pub loss: f64,
}

/// What `status.json` says of a job that has diverged, which outlasts the loss of its metrics.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Diverged {
    pub last_sound_step: u64,
    /// Each is `None` if it is not finite.
    pub level: Option<f64>,
    pub loss: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IdleHost {
    pub host: String,
    pub is_reachable: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RankStatus {
    pub rank: u32,
    pub host: String,
    pub pid: Option<u32>,
    /// `cpu`, or a GPU's UUID.
    pub device: String,
    /// The GPU's model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device_name: Option<String>,
    /// What the host calls itself.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub machine: Option<String>,
    /// How long it has lately computed for a step, without its wait for the others.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub step_seconds: Option<f64>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub straggler: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub gpu: Option<GpuStats>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    format_version: u32,
    /// Also in the lock file while the coordinator that wrote this holds it.
    launch: String,
    /// A second copy of what `cluster.json` cannot be made again without.
    #[serde(skip_serializing_if = "Option::is_none")]
    name_on_workers: Option<String>,
    #[serde(flatten)]
    status: Status,
}

/// The step that the job in `folder` was last to train to.
pub fn last_step_in(folder: &Path) -> Option<u64> {
    let stored = read_versioned::<Stored>(&folder.join(STATUS_FILE), FORMAT_VERSION).ok()??;
    Some(stored.status.last_step).filter(|&step| step > 0)
}

impl JobFolder {
    /// What the last launch here left.
    pub fn earlier_status(&self) -> Result<Option<Status>> {
        let path = self.path().join(STATUS_FILE);
        // A power cut may empty a file that was not synced.
        if path.metadata().is_ok_and(|file| file.len() == 0) {
            return Ok(None);
        }
        Ok(read_versioned::<Stored>(&path, FORMAT_VERSION)?.map(|stored| stored.status))
    }

    /// What the last launch here called the job to its workers.
    pub(crate) fn earlier_name(&self) -> Option<String> {
        let path = self.path().join(STATUS_FILE);
        read_versioned::<Stored>(&path, FORMAT_VERSION).ok()??.name_on_workers
    }

    /// For a launch that was stopped before it had ranks. An earlier status still holds.
    pub fn note_early_stop(&self) -> Result<()> {
        match self.earlier_status() {
            Ok(None) => self.write_status(
                &Status { state: State::Stopped, ..Status::default() },
                Durability::Synced,
            ),
            _ => Ok(()),
        }
    }

    pub fn note_orphans_stopped(&self, saved_step: Option<u64>) -> Result<()> {
        match self.earlier_status()? {
            Some(status) if status.state.is_under_way() => {
                let step = saved_step.unwrap_or(status.step);
                if let Some(death) = status.death().filter(|_| status.restarts.is_none()) {
                    let reason = "a stop was requested".into();
                    let stop = JobEvent { event: EventKind::Stopped, step, rank: None, reason };
                    let mut events = JsonLog::open(self.location(), EVENTS_FILE)?;
                    [death, stop].iter().for_each(|event| events.append_timed(event.step, event));
                    events.flush()?;
                }
                let status = Status { step, ..status.ended(State::Stopped, None) };
                self.write_status(&status, Durability::Synced)
            }
            _ => Ok(()),
        }
    }

    /// It may be called often: a status that has not changed is written only to be synced.
    pub fn write_status(&self, status: &Status, durability: Durability) -> Result<()> {
        let mut written = self.written_status.lock().unwrap();
        if durability == Durability::Cached && written.as_ref() == Some(status) {
            return Ok(());
        }
        let page = self.publish_page().filter(|_| status.state.is_under_way());
        let stored = Stored {
            format_version: FORMAT_VERSION,
            launch: self.location.launch().into(),
            name_on_workers: self.written_name().or_else(|| self.earlier_name()),
            status: Status { page, ..status.clone() },
        };
        self.replace_file(STATUS_FILE, &serde_json::to_vec_pretty(&stored)?, durability)?;
        *written = Some(status.clone());
        Ok(())
    }
}

pub fn has_coordinator(folder: &Path) -> bool {
    current_launch(folder).is_some()
}

pub fn read(folder: &Path) -> Result<Status> {
    // Looking on both sides of the read tells a job that just began or ended from one that died.
    let launch_before = current_launch(folder);
    let stored = read_versioned::<Stored>(&folder.join(STATUS_FILE), FORMAT_VERSION)
        .map_err(|error| with_remedy(error, "The job's next launch writes it again"))
        .or_refuse()?;
    Ok(match (stored, current_launch(folder).or(launch_before)) {
        (Some(stored), Some(launch)) if stored.launch == launch => {
            let secret =
                secret_address(folder, &launch).filter(|_| stored.status.state.is_under_way());
            Status { page: secret.or(stored.status.page), ..stored.status }.unless_outdated()
        }
        (stored, Some(_)) => {
            Status { step: stored.map_or(0, |stored| stored.status.step), ..Status::default() }
        }
        (Some(Stored { status, .. }), None) if status.state.is_under_way() => {
            let error = match status.restarts {
                Some(_) => "its coordinator died, and its ranks ended with it",
                None => {
                    "its coordinator died. Run the same `coord launch` again to go on, or `coord stop` to end any ranks that are left"
                }
            };
            status.ended(State::Failed, Some(error.into()))
        }
        (Some(stored), None) => stored.status,
        (None, None) => refuse!(
            "{} holds no job. Name the folder that was given to --output_dir",
            folder.display()
        ),
    })
}

/// Asks the job to save and end, and waits until its coordinator has gone.
/// Returns whether there was a job to stop.
pub fn stop(folder: &Path) -> Result<bool> {
    if !has_coordinator(folder) {
        return Ok(false);
    }
    if let Some(original) = ClusterRecord::linked_original(folder) {
        refuse!(
            "{} is a copy of {original}, whose job is left alone. Name that folder to stop it",
            folder.display()
        );
    }
    let lock = folder.join(LOCK_FILE);
    let request = folder.join(STOP_FILE);
    let forbidden =
        |path: &Path| format!("cannot write {}. Run this as the job's user", path.display());
    let lock = File::open(&lock).with_context(|| forbidden(&lock))?;
    File::create(&request).with_context(|| forbidden(&request))?;
    files::lock_shared(&lock)?;
    let _ = std::fs::remove_file(request);
    Ok(true)
}
