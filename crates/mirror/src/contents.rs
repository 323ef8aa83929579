//! What a bucket holds of a job.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use coord_checkpoint::MANIFEST_FILE;
use coord_folder::checkpoints::{FINAL_FOLDER, step_of};
use coord_folder::text_log::LOGS_FOLDER;
use coord_folder::{
    EVALUATIONS_FILE, EVENTS_FILE, INPUTS_FILE, JOB_FILE, METRICS_FILE, RECORD_FILE, RESULTS_FILE,
    SETTINGS_FILE, STATUS_FILE,
};
use coord_job::checkpoint_folder;
use coord_store::Object;

use crate::Place;

/// Small, and sent as soon as they change.
pub const SETTINGS: [&str; 4] = [SETTINGS_FILE, INPUTS_FILE, RECORD_FILE, JOB_FILE];
/// They grow, and are sent whole, so only now and then.
pub const LOGS: [&str; 4] = [METRICS_FILE, EVALUATIONS_FILE, EVENTS_FILE, RESULTS_FILE];

pub type Version = (Option<Object>, Option<u64>);

/// By their names within the job.
pub struct Contents(BTreeMap<String, Object>);

impl Contents {
    pub fn list(place: &Place) -> Result<Self> {
        let named = |object: Object| Some((object.url.below(&place.url)?.to_owned(), object));
        Ok(Self(place.bucket.list_all(&place.url)?.into_iter().filter_map(named).collect()))
    }

    pub fn get(&self, name: &str) -> Option<&Object> {
        self.0.get(name)
    }

    /// The objects that lie in `folder` itself, by their names there.
    pub fn in_folder(&self, folder: &str) -> impl Iterator<Item = (&str, &Object)> {
        let prefix = format!("{folder}/");
        let inside = self.0.range(prefix.clone()..);
        let inside = inside.map_while(move |(name, it)| Some((name.strip_prefix(&prefix)?, it)));
        inside.filter(|(name, _)| !name.contains(['/', '\\']))
    }

    /// All but the models. The job's file comes last, so a folder that has it has them all.
    pub fn records(&self) -> impl Iterator<Item = (&str, &Object)> {
        let logs = self.in_folder(LOGS_FOLDER).map(|(name, _)| format!("{LOGS_FOLDER}/{name}"));
        let others = LOGS.into_iter().chain([STATUS_FILE]).chain(SETTINGS).map(String::from);
        let found = logs.chain(others).filter_map(|name| self.0.get_key_value(&name));
        found.map(|(name, object)| (name.as_str(), object))
    }

    /// What changes when a launch writes here.
    pub fn version(&self) -> Version {
        (self.get(JOB_FILE).cloned(), self.whole_steps().pop())
    }

    /// Of the checkpoints that it has any part of.
    pub fn steps(&self) -> BTreeSet<u64> {
        self.0.keys().filter_map(|name| step_of(name.split_once('/')?.0)).collect()
    }

    /// Those whose last part is there, oldest first. One that may not be deleted is emptied.
    pub fn whole_steps(&self) -> Vec<u64> {
        let is_whole = |&step: &u64| self.get(&manifest_of(step)).is_some_and(|it| it.bytes > 0);
        self.steps().into_iter().filter(is_whole).collect()
    }
}

/// Whether a launch uploads an object of this name. Another job may lie in a folder of this one.
pub fn is_of_job(name: &str) -> bool {
    match name.rsplit_once('/') {
        Some((folder, _)) => {
            [FINAL_FOLDER, LOGS_FOLDER].contains(&folder) || step_of(folder).is_some()
        }
        None => LOGS.contains(&name) || name == coord_store::PROBE_FILE,
    }
}

pub fn manifest_of(step: u64) -> String {
    format!("{}/{MANIFEST_FILE}", checkpoint_folder(step))
}
