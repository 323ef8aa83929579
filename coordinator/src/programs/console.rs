//! Shows and logs what the ranks and the coordinator say. A thread does the showing, so that a
//! terminal or pipe that is slow holds up neither heartbeats nor signals.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::sync::mpsc;
use std::time::Duration;

use coord_os::files::duplicate;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::folder::output::{OutputLog, Source};

const FULL_PIPE_PAUSE: Duration = Duration::from_millis(5);
/// Lines are written to their logs at each tick, or sooner once there are this many bytes.
const MAX_UNLOGGED_BYTES: usize = 1 << 20;

/// The host and rank to tell that a chunk of output has been shown.
pub type Receipt = Option<(usize, u32)>;

/// For those who have something to say while the console is in other hands.
pub enum Remark {
    Notice(String),
    Warning(String),
}

enum Item {
    Lines { rank: u32, is_stderr: bool, text: String },
    Notice(String),
    Warning(String),
}

pub struct Console {
    log: OutputLog,
    unlogged_bytes: usize,
    has_log_failed: bool,
    items: mpsc::Sender<(Item, Receipt)>,
    receipts: UnboundedReceiver<Receipt>,
    unshown: usize,
}

impl Console {
    pub fn open(job_folder: crate::folder::Location) -> Self {
        let ((items, queued), (shown, receipts)) = (mpsc::channel(), unbounded_channel());
        std::thread::spawn(move || show(queued, &shown));
        let log = OutputLog::new(job_folder);
        Self { log, unlogged_bytes: 0, has_log_failed: false, items, receipts, unshown: 0 }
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
        self.queue(Item::Lines { rank, is_stderr, text }, receipt);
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

    fn queue(&mut self, item: Item, receipt: Receipt) {
        self.unshown += usize::from(self.items.send((item, receipt)).is_ok());
    }

    pub fn is_behind(&self) -> bool {
        self.unshown > 0
    }

    pub async fn next_receipt(&mut self) -> Option<Receipt> {
        self.receipts.recv().await.inspect(|_| self.unshown -= 1)
    }
}

fn show(items: mpsc::Receiver<(Item, Receipt)>, shown: &UnboundedSender<Receipt>) {
    let mut streams = [duplicate(io::stdout()).ok(), duplicate(io::stderr()).ok()];
    for (item, receipt) in items {
        match item {
            Item::Notice(text) => tracing::info!("{text}"),
            Item::Warning(text) => tracing::warn!("{text}"),
            Item::Lines { rank, is_stderr, text } => {
                // A stream that was closed is written no more, and the logs still get everything.
                let stream = &mut streams[usize::from(is_stderr)];
                stream.take_if(|file| write_all(file, prefixed(rank, &text).as_bytes()).is_err());
            }
        }
        coord_telemetry::output::flush_log();
        let _ = shown.send(receipt);
    }
}

fn prefixed(rank: u32, text: &str) -> String {
    let prefix = format!("[rank {rank}] ");
    let mut lines = String::with_capacity(text.len() + prefix.len());
    for line in text.split_inclusive('\n') {
        lines += &prefix;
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
