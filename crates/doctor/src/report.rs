//! All that the doctor has to say.

use serde::Serialize;

use crate::host::HostReport;
use crate::network::Bandwidth;
use crate::verdict::{Level, Verdict, merged};

/// Raised when a key of the JSON changes its meaning or goes.
const FORMAT_VERSION: u32 = 1;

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
