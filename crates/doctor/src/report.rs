//! All that the doctor has to say.

use serde::Serialize;

use crate::facts::Facts;
use crate::network::{Bandwidth, Network, Path, Route};

/// Raised when a key of the JSON changes its meaning or goes.
const FORMAT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    /// A launch would fail, or get no GPU.
    Problem,
    /// Another program would fail, or a launch might.
    Warning,
    /// It looks wrong and is not.
    Note,
}

#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    pub level: Level,
    /// Names the kind of verdict, for scripts.
    pub check: &'static str,
    /// Those of which it holds. Empty for one on the hosts together.
    pub hosts: Vec<String>,
    pub message: String,
    pub fix: Option<String>,
    /// The fix, for a shell on those hosts.
    pub command: Option<String>,
}

impl Verdict {
    pub fn new(level: Level, check: &'static str, message: impl Into<String>) -> Self {
        Self { level, check, hosts: vec![], message: message.into(), fix: None, command: None }
    }

    /// A problem from an error of a launch's, which says what is wrong and ends with the fix.
    pub fn of_error(check: &'static str, error: &str) -> Self {
        match error.rsplit_once(". ") {
            Some((message, fix)) => Self::new(Level::Problem, check, message).fix(fix),
            None => Self::new(Level::Problem, check, error),
        }
    }

    pub fn on(self, host: &str) -> Self {
        Self { hosts: vec![host.into()], ..self }
    }

    pub fn fix(self, fix: impl Into<String>) -> Self {
        Self { fix: Some(fix.into()), ..self }
    }

    pub fn command(self, command: impl Into<String>) -> Self {
        Self { command: Some(command.into()), ..self }
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct HostReport {
    /// As in the hosts file.
    pub host: String,
    /// Why it has no facts.
    pub error: Option<String>,
    /// `None` for the machine that the doctor itself runs on.
    pub worker: Option<WorkerFacts>,
    #[serde(flatten)]
    pub facts: Option<Facts>,
    pub network: Option<Network>,
    pub route: Option<Route>,
    /// To the hosts that it dialled.
    pub paths: Vec<Path>,
    /// The hosts that were to dial it, and of whose attempt nothing is known.
    pub unheard_callers: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct WorkerFacts {
    pub release: String,
    /// What it offers instead of GPUs.
    pub cpu_slots: u32,
}

impl HostReport {
    pub fn new(host: String) -> Self {
        Self { host, ..Self::default() }
    }

    pub fn offer(&mut self, release: String, cpu_slots: u32) {
        self.worker = Some(WorkerFacts { release, cpu_slots });
    }
}

#[derive(Debug, Serialize)]
pub struct Report {
    version: u32,
    /// Whether no verdict is a problem.
    ok: bool,
    pub hosts: Vec<HostReport>,
    pub all_reduce: Option<Bandwidth>,
    /// The gravest first.
    pub verdicts: Vec<Verdict>,
}

impl Report {
    /// Judges the hosts. `found` are verdicts that the caller came to by itself.
    pub fn new(hosts: Vec<HostReport>, all_reduce: Option<Bandwidth>, found: Vec<Verdict>) -> Self {
        let verdicts = merged([crate::judge::all(&hosts), found].concat());
        let ok = verdicts.iter().all(|verdict| verdict.level != Level::Problem);
        Self { version: FORMAT_VERSION, ok, hosts, all_reduce, verdicts }
    }

    pub fn problems(&self) -> usize {
        self.count(Level::Problem)
    }

    pub(crate) fn count(&self, level: Level) -> usize {
        self.verdicts.iter().filter(|verdict| verdict.level == level).count()
    }
}

/// What holds of many hosts is said once.
pub(crate) fn merged(verdicts: Vec<Verdict>) -> Vec<Verdict> {
    let mut merged: Vec<Verdict> = Vec::new();
    for verdict in verdicts {
        let is_same = |it: &&mut Verdict| {
            (it.level, &it.message, &it.fix, &it.command)
                == (verdict.level, &verdict.message, &verdict.fix, &verdict.command)
        };
        match merged.iter_mut().find(is_same) {
            Some(same) => {
                same.hosts.extend(verdict.hosts);
                same.hosts.dedup();
            }
            None => merged.push(verdict),
        }
    }
    merged.sort_by_key(|verdict| verdict.level);
    merged
}
