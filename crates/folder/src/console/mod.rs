//! A job's output. Each line is shown on the terminal, and kept in `logs/`.

mod backlog;

use std::cell::{RefCell, RefMut};
use std::collections::HashSet;
use std::rc::Rc;

use coord_job::JobEvent;

use crate::Location;
use crate::text_log::{Source, TextLog};
use backlog::{Backlog, Receipt};

const WARNINGS_REMEMBERED: usize = 256;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Level {
    #[default]
    Info,
    Warning,
}

/// A line of our own for standard error, with the fields that it has in a JSON log.
#[derive(Default)]
struct Notice {
    level: Level,
    text: String,
    event: Option<String>,
    step: Option<u64>,
    rank: Option<u32>,
}

impl Notice {
    fn show(self) {
        let Self { level, text, event, step, rank } = self;
        match level {
            Level::Info => tracing::info!(event, step, rank, "{text}"),
            Level::Warning => tracing::warn!(event, step, rank, "{text}"),
        }
    }
}

/// Its clones all write to the same place, in the order of their calls.
#[derive(Clone)]
pub struct Console {
    log: Rc<RefCell<TextLog>>,
    backlog: Rc<RefCell<Backlog>>,
    /// The ranks' warnings that have been shown.
    relayed: Rc<RefCell<HashSet<String>>>,
}

impl Console {
    pub fn open(folder: Location) -> Self {
        let log = RefCell::new(TextLog::new(folder)).into();
        Self { log, backlog: RefCell::new(Backlog::start()).into(), relayed: Rc::default() }
    }

    pub fn say(&self, text: impl Into<String>) {
        self.notify(Notice { text: text.into(), ..Notice::default() });
    }

    pub fn warn(&self, text: impl Into<String>) {
        self.notify(Notice { level: Level::Warning, text: text.into(), ..Notice::default() });
    }

    /// A line about a rank goes into that rank's file.
    pub fn announce(&self, event: &JobEvent, level: Level, text: String) {
        let kind = serde_json::to_value(event.event).unwrap_or_default();
        let kind = kind.as_str().map(String::from);
        self.notify(Notice { level, text, event: kind, step: Some(event.step), rank: event.rank });
    }

    fn notify(&self, notice: Notice) {
        let source = notice.rank.map_or(Source::Coordinator, Source::Rank);
        let heading = if notice.level == Level::Warning { "warning: " } else { "" };
        self.record(source, &format!("{heading}{}", notice.text));
        self.backlog().push_notice(notice);
    }

    /// For the files alone.
    pub fn record(&self, source: Source, text: &str) {
        self.log.borrow_mut().append(source, text);
    }

    /// A line from a rank of a launch, which is shown as part of our own log. Ranks on like devices
    /// warn of the same things, so a warning that has been shown goes only into the files.
    pub fn relay(&self, rank: u32, line: &str) {
        self.record(Source::Rank(rank), line);
        if line.starts_with("warning: ") {
            let mut relayed = self.relayed.borrow_mut();
            if relayed.contains(line) {
                return;
            }
            if relayed.len() < WARNINGS_REMEMBERED {
                relayed.insert(line.into());
            }
        }
        let text = format!("[rank {rank}] {line}");
        self.backlog().push_notice(Notice { text, rank: Some(rank), ..Notice::default() });
    }

    /// Whole lines, or none, from a user's program. They go to the stream that the program chose,
    /// unless they have no `prefix`.
    pub fn print(
        &self,
        rank: u32,
        is_stderr: bool,
        prefix: Option<&str>,
        text: &str,
        receipt: Receipt,
    ) {
        if let Some(lines) = text.strip_suffix('\n') {
            self.record(Source::Rank(rank), lines);
        }
        if self.backlog().overflows_for_the_first_time() {
            self.warn(
                "nobody reads our output, so some of the ranks' lines are only in their logs",
            );
        }
        let lines = text.split_inclusive('\n').filter_map(|line| Some([prefix?, line]));
        self.backlog().push_lines(is_stderr, lines.flatten().collect(), receipt);
    }

    pub fn backlog(&self) -> RefMut<'_, Backlog> {
        self.backlog.borrow_mut()
    }

    /// The host and rank of the next chunk of output that has been shown.
    pub async fn next_receipt(&self) -> Receipt {
        std::future::poll_fn(|context| self.backlog().poll_receipt(context)).await
    }

    /// Nothing depends on the files, so a failure is only a warning, once.
    pub fn flush(&self) {
        if let Some(error) = self.log.borrow_mut().flush_or_new_failure() {
            let text = format!("{error:#}. Its lines wait in memory");
            self.backlog().push_notice(Notice { level: Level::Warning, text, ..Notice::default() });
        }
    }
}
