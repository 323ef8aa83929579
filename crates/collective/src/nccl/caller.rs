//! A thread that makes NCCL's calls. Joining, aborting and the first use of each algorithm all
//! talk to the peers and can hang, so the deadline has to be kept from outside.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use coord_cuda::{Span, Stream};

use super::library::{Communicator, Operation};

/// How long an abort may take before it is left to the end of the process.
const ABORT_DEADLINE: Duration = Duration::from_secs(5);

pub(super) struct Caller {
    /// `None` once aborted.
    communicator: Option<Arc<Communicator>>,
    requests: SyncSender<(Operation, Span)>,
    replies: Receiver<Result<()>>,
    deadline: Duration,
}

impl Caller {
    pub(super) fn connect(
        stream: Arc<Stream>,
        id: &[u8],
        rank: usize,
        world_size: usize,
        deadline: Duration,
    ) -> Result<Self> {
        let id = id.to_vec();
        // With no room in the channel, the thread learns if nobody waits for it any more.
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
        let communicator = Some(receive(&joined, deadline)?);
        Ok(Self { communicator, requests, replies, deadline })
    }

    /// Returns once the operation is in the stream.
    pub(super) fn call(&mut self, operation: Operation, span: Span) -> Result<()> {
        self.communicator()?;
        self.requests.send((operation, span)).ok().context("NCCL's thread has ended")?;
        receive(&self.replies, self.deadline).inspect_err(|_| self.abort())
    }

    /// Fails if an operation has failed in the background.
    pub(super) fn check(&self) -> Result<()> {
        self.communicator()?.check()
    }

    /// Ends whatever is under way, be it a kernel or a call that hangs.
    pub(super) fn abort(&mut self) {
        let Some(communicator) = self.communicator.take() else { return };
        let (done, aborted) = mpsc::channel::<()>();
        let spawned = thread::Builder::new().name("nccl-abort".into()).spawn(move || {
            communicator.abort();
            drop(communicator);
            drop(done);
        });
        if spawned.is_err()
            || aborted.recv_timeout(ABORT_DEADLINE) == Err(RecvTimeoutError::Timeout)
        {
            tracing::warn!("NCCL did not abort within {ABORT_DEADLINE:?}");
        }
    }

    fn communicator(&self) -> Result<&Communicator> {
        self.communicator.as_deref().context("NCCL was aborted after an earlier error")
    }
}

fn receive<T>(replies: &Receiver<Result<T>>, deadline: Duration) -> Result<T> {
    match replies.recv_timeout(deadline) {
        Ok(reply) => reply,
        Err(RecvTimeoutError::Timeout) => bail!("waited {deadline:?} for the other ranks in NCCL"),
        Err(RecvTimeoutError::Disconnected) => bail!("NCCL's thread has ended"),
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.abort();
    }
}
