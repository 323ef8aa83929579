//! Shows and logs what the ranks and the coordinator say. A thread does the showing, so that a
//! terminal or pipe that is slow holds up neither heartbeats nor signals.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::sync::mpsc;
use std::time::{Duration, Instant};

use coord_os::files::duplicate;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::folder::output::{OutputLog, Source};

const FULL_PIPE_PAUSE: Duration = Duration::from_millis(5);
/// Lines are written to their logs at each tick, or sooner once there are this many bytes.
const MAX_UNLOGGED_BYTES: usize = 1 << 20;
/// After this long without taking a line, our output counts as unread.
const STALL: Duration = Duration::from_secs(1);
/// What may queue up for unread output while the ranks are not held back. The logs get the rest.
const MAX_UNSHOWN_BYTES: usize = 16 << 20;

/// The host and rank to tell that a chunk of output has been shown.
pub type Receipt = Option<(usize, u32)>;

/// For those who have something to say while the console is in other hands.
pub enum Remark {
    Notice(String),
    Warning(String),
}

enum Item {
    Lines { is_stderr: bool, text: String },
    Notice(String),
    Warning(String),
}

pub struct Console {
    log: OutputLog,
    unlogged_bytes: usize,
    has_log_failed: bool,
    /// By rank. The lines of a rank that has none are only logged.
    pub prefixes: Vec<Option<String>>,
    items: mpsc::Sender<Item>,
    shown: UnboundedReceiver<()>,
    /// The receipt and size of each item in the queue.
    unshown: VecDeque<(Receipt, usize)>,
    unshown_bytes: usize,
    moved_at: Instant,
    /// Receipts that need not wait for the queue.
    due: VecDeque<(usize, u32)>,
    is_released: bool,
    has_skipped: bool,
}

impl Console {
    pub fn open(job_folder: crate::folder::Location) -> Self {
        let ((items, queued), (reporter, shown)) = (mpsc::channel(), unbounded_channel());
        std::thread::spawn(move || show(queued, &reporter));
        Self {
            log: OutputLog::new(job_folder),
            unlogged_bytes: 0,
            has_log_failed: false,
            prefixes: vec![],
            items,
            shown,
            unshown: VecDeque::new(),
            unshown_bytes: 0,
            moved_at: Instant::now(),
            due: VecDeque::new(),
            is_released: false,
            has_skipped: false,
        }
    }

    /// `text` is whole lines, or empty.
    pub fn print(&mut self, rank: u32, is_stderr: bool, text: String, receipt: Receipt) {
        if let Some(lines) = text.strip_suffix('\n') {
            self.log.append(Source::Rank(rank), lines);
            self.unlogged_bytes += text.len();
        }
        if self.unlogged_bytes > MAX_UNLOGGED_BYTES {
            self.flush_logs();
        }
        let is_skipped = self.is_released && self.unshown_bytes > MAX_UNSHOWN_BYTES;
        if is_skipped && !std::mem::replace(&mut self.has_skipped, true) {
            self.warn(
                "nobody reads our output, so some of the ranks' lines are only in their logs"
                    .into(),
            );
        }
        match &self.prefixes[rank as usize] {
            Some(prefix) if !is_skipped && !text.is_empty() => {
                self.queue(Item::Lines { is_stderr, text: prefixed(prefix, &text) }, receipt);
            }
            _ => self.due.extend(receipt),
        }
    }

    pub fn say(&mut self, text: String) {
        self.record(&text);
        self.queue(Item::Notice(text), None);
    }

    pub fn warn(&mut self, text: String) {
        self.record(&format!("warning: {text}"));
        self.queue(Item::Warning(text), None);
    }

    /// For the log alone.
    pub fn record(&mut self, text: &str) {
        self.log.append(Source::Coordinator, text);
    }

    /// Logs that cannot be written are no reason to end the program.
    pub fn flush_logs(&mut self) {
        self.unlogged_bytes = 0;
        if let Err(error) = self.log.flush()
            && !std::mem::replace(&mut self.has_log_failed, true)
        {
            self.queue(Item::Warning(format!("{error:#}")), None);
        }
    }

    fn queue(&mut self, item: Item, mut receipt: Receipt) {
        let bytes = match &item {
            Item::Lines { text, .. } => text.len(),
            // Standard error may well be read while standard output is not.
            Item::Notice(text) if self.is_stalled() => return tracing::info!("{text}"),
            Item::Warning(text) if self.is_stalled() => return tracing::warn!("{text}"),
            _ => 0,
        };
        if self.unshown.is_empty() {
            self.moved_at = Instant::now();
        }
        self.due.extend(receipt.take_if(|_| self.is_released));
        if self.items.send(item).is_ok() {
            self.unshown.push_back((receipt, bytes));
            self.unshown_bytes += bytes;
        }
    }

    /// While `is_urgent`, no rank waits for output that nobody reads, since one that is stuck in a
    /// `print` can neither save nor exit.
    pub fn set_urgent(&mut self, is_urgent: bool) {
        self.is_released = is_urgent && self.is_stalled();
        if self.is_released {
            self.due.extend(self.unshown.iter_mut().filter_map(|(receipt, _)| receipt.take()));
        }
    }

    pub fn is_behind(&self) -> bool {
        !self.unshown.is_empty()
    }

    pub fn is_stalled(&self) -> bool {
        self.is_behind() && self.moved_at.elapsed() > STALL
    }

    pub async fn next_receipt(&mut self) -> Option<Receipt> {
        if let Some(due) = self.due.pop_front() {
            return Some(Some(due));
        }
        self.shown.recv().await?;
        let (receipt, bytes) = self.unshown.pop_front()?;
        (self.unshown_bytes, self.moved_at) = (self.unshown_bytes - bytes, Instant::now());
        Some(receipt)
    }
}

fn show(items: mpsc::Receiver<Item>, shown: &UnboundedSender<()>) {
    let mut streams = [duplicate(io::stdout()).ok(), duplicate(io::stderr()).ok()];
    for item in items {
        match item {
            Item::Notice(text) => tracing::info!("{text}"),
            Item::Warning(text) => tracing::warn!("{text}"),
            Item::Lines { is_stderr, text } => {
                // A stream that was closed is written no more, and the logs still get everything.
                let stream = &mut streams[usize::from(is_stderr)];
                stream.take_if(|file| write_all(file, text.as_bytes()).is_err());
            }
        }
        coord_telemetry::output::flush_log();
        let _ = shown.send(());
    }
}

fn prefixed(prefix: &str, text: &str) -> String {
    let mut lines = String::with_capacity(text.len() + prefix.len());
    for line in text.split_inclusive('\n') {
        lines += prefix;
        lines += line;
    }
    lines
}

/// Another program may have left the stream non-blocking.
fn write_all(file: &mut File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match file.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(error)
                if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) =>
            {
                std::thread::sleep(FULL_PIPE_PAUSE);
            }
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
