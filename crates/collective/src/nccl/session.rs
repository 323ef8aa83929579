//! A communicator from its join to its end. NCCL can abort safely only one that never blocks, so
//! every call is polled until it has taken effect.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use coord_nvidia::{Flag, Span, Stream};

use super::library::{Communicator, Operation};
use crate::Abort;

/// How long NCCL may take to end before it is left to the end of the process.
const END_DEADLINE: Duration = Duration::from_secs(5);
const WATCH_INTERVAL: Duration = Duration::from_millis(10);
/// A wait yields for this long before it starts to sleep, since most end sooner.
const EAGER: Duration = Duration::from_millis(2);
const NAP: Duration = Duration::from_micros(100);

/// `None` from the moment that it starts to end. The lock keeps other calls away from an abort.
type Shared = Arc<Mutex<Option<Communicator>>>;
type Ending = fn(Communicator);

pub(super) struct Session {
    communicator: Shared,
    deadline: Duration,
    abort: Abort,
    /// Tells the watcher how to end, and hangs up when it has. `None` once used.
    watcher: Option<(Sender<Ending>, Receiver<()>)>,
}

impl Session {
    /// `ending` is raised just before the communicator ends.
    pub(super) fn connect(
        stream: Arc<Stream>,
        id: &[u8],
        [rank, world_size]: [usize; 2],
        deadline: Duration,
        abort: Abort,
        ending: Arc<Flag>,
    ) -> Result<Self> {
        let communicator = Shared::default();
        let (order, orders) = mpsc::channel();
        let (alive, ended) = mpsc::channel();
        *lock(&communicator) = Some(Communicator::start_joining(stream, id, rank, world_size)?);
        let watched = communicator.clone();
        let flag = abort.clone();
        thread::Builder::new().name("nccl".into()).spawn(move || {
            watch(&watched, &flag, &orders, &ending);
            drop(ending);
            drop(alive);
        })?;
        let session = Self { communicator, deadline, abort, watcher: Some((order, ended)) };
        session.wait_until(|| Ok(true)).context(
            "NCCL did not connect the ranks; see that NCCL_SOCKET_IFNAME names an interface that \
             joins the hosts",
        )?;
        Ok(session)
    }

    /// Returns once the operation is in the stream.
    pub(super) fn call(&mut self, operation: Operation, span: Span) -> Result<()> {
        let started = self.abort.check().and_then(|()| self.with(|it| it.start(operation, span)));
        started.and_then(|()| self.wait_until(|| Ok(true))).inspect_err(|_| self.abort())
    }

    /// Waits for NCCL's last call and for `is_done`. It polls, because a wait inside the driver
    /// would never end if a peer were gone.
    pub(super) fn wait_until(&self, is_done: impl Fn() -> Result<bool>) -> Result<()> {
        let started = Instant::now();
        let deadline = self.deadline;
        loop {
            // In this order: an operation that fails or is aborted also leaves its stream idle.
            let is_done = is_done()?;
            if self.with(Communicator::is_ready)? && is_done {
                return Ok(());
            }
            let waited = started.elapsed();
            ensure!(waited < deadline, "waited {deadline:?} for the other ranks in NCCL");
            if waited < EAGER { thread::yield_now() } else { thread::sleep(NAP) }
        }
    }

    /// Ends whatever is under way, be it a kernel or a join.
    pub(super) fn abort(&mut self) {
        self.end(Communicator::abort);
    }

    /// Lets data that is on its way to the peers leave. The stream must be idle.
    pub(super) fn close(&mut self) {
        if !self.abort.is_triggered() {
            self.end(Communicator::destroy);
        }
    }

    fn end(&mut self, how: Ending) {
        let Some((order, ended)) = self.watcher.take() else { return };
        let _ = order.send(how);
        if ended.recv_timeout(END_DEADLINE) == Err(RecvTimeoutError::Timeout) {
            tracing::warn!("NCCL did not end within {END_DEADLINE:?}");
        }
    }

    fn with<T>(&self, call: impl FnOnce(&Communicator) -> Result<T>) -> Result<T> {
        call(lock(&self.communicator).as_ref().context("NCCL was aborted")?)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.abort();
    }
}

/// Ends the communicator when told to, or as soon as `abort` is triggered. That takes a thread,
/// since the driver may be holding the stepping one behind a collective that cannot finish.
fn watch(communicator: &Shared, abort: &Abort, orders: &Receiver<Ending>, is_ending: &Flag) {
    let ending = loop {
        match orders.recv_timeout(WATCH_INTERVAL) {
            Ok(ending) => break ending,
            Err(RecvTimeoutError::Timeout) if !abort.is_triggered() => {}
            Err(_) => break Communicator::abort,
        }
    };
    let taken = lock(communicator).take();
    is_ending.raise();
    taken.into_iter().for_each(ending);
}

fn lock(shared: &Shared) -> MutexGuard<'_, Option<Communicator>> {
    shared.lock().unwrap_or_else(PoisonError::into_inner)
}
