//! Runs exchanges in the order in which they were started: on a thread of their own while the
//! rank computes, and on the rank's once it waits, which spares it two changes of thread.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Result, anyhow};
use coord_compute::Buffer;
use rustix::fd::OwnedFd;
use rustix::net::Shutdown;

use super::algorithms;
use super::links::Links;
use crate::{Exchange, Mark};

/// Less than this is not worth waking a thread for, and is left to the next wait.
const LEAST_BYTES_IN_BACKGROUND: usize = 64 << 10;

/// How soon a wait notices that the thread has panicked.
const LOOK_AGAIN: Duration = Duration::from_millis(100);

pub struct Reducer {
    work: Arc<Work>,
    is_awaited: Arc<AtomicBool>,
    /// Shutting these down wakes the thread from any wait.
    sockets: [OwnedFd; 2],
    thread: Option<JoinHandle<()>>,
    /// Started since the thread was last woken.
    unannounced_bytes: usize,
    started: u64,
}

struct Work {
    /// Whoever holds the links empties the queue.
    links: Mutex<Links>,
    queue: Mutex<VecDeque<(Exchange, Buffer)>>,
    /// How many have ended, well or not.
    ended: Mutex<u64>,
    one_has_ended: Condvar,
    failure: Mutex<Option<anyhow::Error>>,
    is_over: AtomicBool,
}

impl Reducer {
    pub fn new(links: Links) -> Result<Self> {
        let sockets = links.sockets()?;
        let is_awaited = links.is_awaited.clone();
        let work = Arc::new(Work {
            links: Mutex::new(links),
            queue: Mutex::default(),
            ended: Mutex::default(),
            one_has_ended: Condvar::new(),
            failure: Mutex::default(),
            is_over: AtomicBool::new(false),
        });
        let shared = work.clone();
        let thread = thread::Builder::new().name("ring".into()).spawn(move || {
            while !shared.is_over.load(Ordering::Acquire) {
                if let Ok(mut links) = shared.links.try_lock() {
                    shared.empty_queue(&mut links);
                }
                thread::park();
                // If this has taken the rank's core, the rank may be about to do the work itself.
                thread::yield_now();
            }
        })?;
        Ok(Self {
            work,
            is_awaited,
            sockets,
            thread: Some(thread),
            unannounced_bytes: 0,
            started: 0,
        })
    }

    pub fn start(&mut self, exchange: Exchange, values: &Buffer) -> Result<()> {
        self.work.check()?;
        lock(&self.work.queue).push_back((exchange, values.clone()));
        self.started += 1;
        self.unannounced_bytes += values.bytes();
        if self.unannounced_bytes >= LEAST_BYTES_IN_BACKGROUND {
            self.announce();
        }
        Ok(())
    }

    fn announce(&mut self) {
        self.unannounced_bytes = 0;
        self.thread.iter().for_each(|thread| thread.thread().unpark());
    }

    /// The thread takes up all that is queued, since other ranks may wait for it before this one does.
    pub fn mark(&mut self) -> Mark {
        self.announce();
        Mark(self.started)
    }

    pub fn wait_for(&mut self, Mark(count): Mark) -> Result<()> {
        let work = &self.work;
        self.is_awaited.store(true, Ordering::Relaxed);
        let mut ended = lock(&work.ended);
        while *ended < count && work.is_usable() {
            let woken = work.one_has_ended.wait_timeout(ended, LOOK_AGAIN);
            ended = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        drop(ended);
        self.is_awaited.store(false, Ordering::Relaxed);
        work.check()
    }

    /// Completes all that was started, and then runs `operation`.
    pub fn finish_then(&mut self, operation: impl FnOnce(&mut Links) -> Result<()>) -> Result<()> {
        self.unannounced_bytes = 0;
        self.is_awaited.store(true, Ordering::Relaxed);
        let mut links = lock(&self.work.links);
        self.work.empty_queue(&mut links);
        self.work.attempt(|| operation(&mut links));
        self.is_awaited.store(false, Ordering::Relaxed);
        self.work.check()
    }
}

impl Work {
    fn empty_queue(&self, links: &mut Links) {
        let next = || lock(&self.queue).pop_front();
        while let Some((exchange, buffer)) = next() {
            self.attempt(|| algorithms::exchange(links, exchange, &mut buffer.host_write()?));
            *lock(&self.ended) += 1;
            self.one_has_ended.notify_one();
        }
    }

    /// After a failure the links are out of step, so nothing more is sent.
    fn attempt(&self, operation: impl FnOnce() -> Result<()>) {
        if self.is_usable()
            && let Err(error) = operation()
        {
            *lock(&self.failure) = Some(error);
            self.is_over.store(true, Ordering::Release);
        }
    }

    fn is_usable(&self) -> bool {
        !self.is_over.load(Ordering::Acquire) && !self.links.is_poisoned()
    }

    fn check(&self) -> Result<()> {
        if !self.is_usable() {
            let failure = lock(&self.failure).take();
            return Err(failure.unwrap_or_else(|| anyhow!("the ring has already failed")));
        }
        Ok(())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Drop for Reducer {
    fn drop(&mut self) {
        self.work.is_over.store(true, Ordering::Release);
        for socket in &self.sockets {
            let _ = rustix::net::shutdown(socket, Shutdown::Both);
        }
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
