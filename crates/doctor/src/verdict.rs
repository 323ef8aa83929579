//! One finding of the doctor, with its fix.

use std::fmt::{self, Display, Formatter};

use serde::Serialize;

use crate::wording::{one_line, some_of};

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

    pub(crate) fn headline(&self) -> String {
        let colon = if self.hosts.is_empty() { "" } else { ": " };
        one_line(&format!("{}{colon}{}", some_of(&self.hosts), self.message))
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

/// On one line, for a log.
impl Display for Verdict {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.write_str(&self.headline())?;
        self.fix.iter().try_for_each(|fix| write!(out, ". {}", one_line(fix)))?;
        self.command.iter().try_for_each(|command| write!(out, ": `{}`", one_line(command)))
    }
}
