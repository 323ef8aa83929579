//! A thread that makes NCCL's calls. Joining, aborting and the first use of each algorithm all
//! talk to the peers and can hang, so the deadline has to be kept from outside.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use coord_cuda::{Span, Stream};

use super::library::{Communicator, Operation};
use crate::Abort;

/// How long NCCL may take to end before it is left to the end of the process.
const END_DEADLINE: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

pub(super) struct Caller {
    /// `None` once aborted.
    communicator: Option<Arc<Communicator>>,
    requests: SyncSender<(Operation, Span)>,
    replies: Receiver<Result<()>>,
    patience: Patience,
}

impl Caller {
    pub(super) fn connect(
        stream: Arc<Stream>,
        id: &[u8],
        rank: usize,
        world_size: usize,
        patience: Patience,
    ) -> Result<Self> {
        let id = id.to_vec();
        // With no room in the channel, the thread learns if nobody waits for it any more. A join
        // has no handle to abort, so one that is given up is left to end by itself.
        let (announce, joined) = mpsc::sync_channel(0);
        let (requests, inbox) = mpsc::sync_channel(1);
        let (outbox, replies) = mpsc::sync_channel(1);
        thread::Builder::new().name("nccl".into()).spawn(move || {
            let communicator = match Communicator::join(stream, &id, rank, world_size) {
                Ok(communicator) => Arc::new(communicator),
                Err(error) => return drop(announce.send(Err(error))),
            };
            let shared = Arc::downgrade(&communicator);
            if let Err(mpsc::SendError(Ok(unwanted))) = announce.send(Ok(communicator)) {
                return unwanted.abort();
            }
            for (operation, span) in inbox {
                let Some(result) = shared.upgrade().map(|joined| joined.enqueue(operation, span))
                else {
                    break;
                };
                let _ = outbox.send(result);
            }
        })?;
        let communicator = Some(patience.receive(&joined)?);
        Ok(Self { communicator, requests, replies, patience })
    }

    /// Returns once the operation is in the stream.
    pub(super) fn call(&mut self, operation: Operation, span: Span) -> Result<()> {
        self.patience.abort.check().inspect_err(|_| self.abort())?;
        self.communicator()?;
        self.requests.send((operation, span)).ok().context("NCCL's thread has ended")?;
        self.patience.receive(&self.replies).inspect_err(|_| self.abort())
    }

    /// Fails if an operation has failed in the background.
    pub(super) fn check(&self) -> Result<()> {
        self.communicator()?.check()
    }

    /// Ends whatever is under way, be it a kernel or a call that hangs.
    pub(super) fn abort(&mut self) {
        self.end(Communicator::abort);
    }

    /// Lets data that is on its way to the peers leave. The stream must be idle.
    pub(super) fn close(&mut self) {
        self.end(Communicator::destroy);
    }

    fn end(&mut self, how: fn(&Communicator)) {
        let Some(communicator) = self.communicator.take() else { return };
        let (done, ended) = mpsc::channel();
        let _ = thread::Builder::new().name("nccl-end".into()).spawn(move || {
            how(&communicator);
            drop(communicator);
            done.send(())
        });
        if ended.recv_timeout(END_DEADLINE).is_err() {
            tracing::warn!("NCCL did not end within {END_DEADLINE:?}");
        }
    }

    fn communicator(&self) -> Result<&Communicator> {
        self.communicator.as_deref().context("NCCL was aborted after an earlier error")
    }
}

/// When a wait for the other ranks gives up.
#[derive(Clone)]
pub(super) struct Patience {
    pub deadline: Duration,
    pub abort: Abort,
}

impl Patience {
    /// Fails if a wait that began at `started` must end.
    pub(super) fn check(&self, started: Instant) -> Result<()> {
        self.abort.check()?;
        let deadline = self.deadline;
        ensure!(started.elapsed() < deadline, "waited {deadline:?} for the other ranks in NCCL");
        Ok(())
    }

    fn receive<T>(&self, replies: &Receiver<Result<T>>) -> Result<T> {
        let started = Instant::now();
        loop {
            match replies.recv_timeout(POLL_INTERVAL) {
                Ok(reply) => return reply,
                Err(RecvTimeoutError::Timeout) => self.check(started)?,
                Err(RecvTimeoutError::Disconnected) => bail!("NCCL's thread has ended"),
            }
        }
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.abort();
    }
}
