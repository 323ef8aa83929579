//! Output that has yet to be shown. A thread does the showing, so that a terminal or pipe that is
//! slow holds up neither heartbeats nor signals.

use std::collections::VecDeque;
use std::io;
use std::sync::mpsc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use coord_os::files::duplicate;
use coord_telemetry::output::{flush_log, write_whole};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::Notice;

/// After this long without taking a line, our output counts as unread.
const STALL: Duration = Duration::from_secs(1);
/// What may queue up for unread output while the ranks are not held back. The logs get the rest.
const MAX_UNSHOWN_BYTES: usize = 16 << 20;

/// The host and rank to tell that a chunk of output has been shown.
pub type Receipt = Option<(usize, u32)>;

enum Item {
    Lines { is_stderr: bool, text: String },
    Notice(Notice),
}

pub struct Backlog {
    items: mpsc::Sender<Item>,
    shown: UnboundedReceiver<()>,
    /// The receipt and size of each item in the queue.
    unshown: VecDeque<(Receipt, usize)>,
    unshown_bytes: usize,
    moved_at: Instant,
    /// Receipts that need not wait for the queue.
    due: VecDeque<(usize, u32)>,
    is_released: bool,
    has_overflowed: bool,
}

impl Backlog {
    pub(super) fn start() -> Self {
        let (items, queued) = mpsc::channel();
        let (reporter, shown) = unbounded_channel();
        std::thread::spawn(move || show(queued, &reporter));
        Self {
            items,
            shown,
            unshown: VecDeque::new(),
            unshown_bytes: 0,
            moved_at: Instant::now(),
            due: VecDeque::new(),
            is_released: false,
            has_overflowed: false,
        }
    }

    /// It follows the lines before it, unless they are stuck: standard error may well be read while
    /// standard output is not.
    pub(super) fn push_notice(&mut self, notice: Notice) {
        if self.is_behind() && !self.is_stalled() {
            self.push(Item::Notice(notice), None, 0);
        } else {
            notice.show();
        }
    }

    pub(super) fn push_lines(&mut self, is_stderr: bool, text: String, receipt: Receipt) {
        let bytes = text.len();
        if bytes == 0 || self.overflows() {
            self.due.extend(receipt);
        } else {
            self.push(Item::Lines { is_stderr, text }, receipt, bytes);
        }
    }

    fn push(&mut self, item: Item, mut receipt: Receipt, bytes: usize) {
        if self.unshown.is_empty() {
            self.moved_at = Instant::now();
        }
        self.due.extend(receipt.take_if(|_| self.is_released));
        if self.items.send(item).is_ok() {
            self.unshown.push_back((receipt, bytes));
            self.unshown_bytes += bytes;
        }
    }

    fn overflows(&self) -> bool {
        self.is_released && self.unshown_bytes > MAX_UNSHOWN_BYTES
    }

    pub(super) fn overflows_for_the_first_time(&mut self) -> bool {
        self.overflows() && !std::mem::replace(&mut self.has_overflowed, true)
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

    pub(super) fn poll_receipt(&mut self, context: &mut Context<'_>) -> Poll<Receipt> {
        if let Some(due) = self.due.pop_front() {
            return Poll::Ready(Some(due));
        }
        let Poll::Ready(Some(())) = self.shown.poll_recv(context) else { return Poll::Pending };
        let (receipt, bytes) = self.unshown.pop_front().expect("only what was queued is shown");
        self.unshown_bytes -= bytes;
        self.moved_at = Instant::now();
        Poll::Ready(receipt)
    }
}

fn show(items: mpsc::Receiver<Item>, shown: &UnboundedSender<()>) {
    let mut streams = [duplicate(io::stdout()).ok(), duplicate(io::stderr()).ok()];
    for item in items {
        match item {
            Item::Notice(notice) => notice.show(),
            Item::Lines { is_stderr, text } => {
                flush_log();
                // A stream that was closed is written no more, and the logs still get everything.
                let stream = &mut streams[usize::from(is_stderr)];
                stream.take_if(|file| write_whole(file, text.as_bytes()).is_err());
            }
        }
        let _ = shown.send(());
    }
}
