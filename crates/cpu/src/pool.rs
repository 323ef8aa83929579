//! Threads that help the caller through a list of tasks. The caller never waits for a helper that
//! has not started, and idle helpers sleep, so ranks can share cores. Nothing here allocates once
//! the threads run, which general-purpose pools do not promise.
#![allow(unsafe_code)]

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};

use anyhow::{Context, Result};

/// What each thread runs, given its number.
type Job<'a> = &'a (dyn Fn(usize) + Sync);

#[derive(Default)]
struct State {
    job: Option<Job<'static>>,
    /// Counts the jobs, so that a helper joins each at most once.
    round: u64,
    busy_helpers: usize,
    panicked: bool,
    closing: bool,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    posted: Condvar,
    finished: Condvar,
}

/// Each thread has a `W` of its own to work in.
pub struct Pool<W> {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    workspaces: Vec<Mutex<W>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl<W: Default + Send> Pool<W> {
    /// `threads` counts the caller.
    pub fn new(threads: usize) -> Result<Self> {
        let workspaces = (0..threads).map(|_| Mutex::default()).collect();
        let mut pool = Self { shared: Arc::default(), helpers: Vec::new(), workspaces };
        for thread in 1..threads {
            let shared = pool.shared.clone();
            let helper = Builder::new()
                .name(format!("compute-{thread}"))
                .spawn(move || shared.help(thread))
                .with_context(|| format!("cannot start {threads} threads; lower --threads"))?;
            pool.helpers.push(helper);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workspaces.len()
    }

    pub fn workspaces(&mut self) -> impl Iterator<Item = MutexGuard<'_, W>> {
        self.workspaces.iter().map(lock)
    }

    /// Runs `work` on every task, each on whichever thread is free.
    pub fn for_each<T: Send>(
        &mut self,
        mut tasks: impl Iterator<Item = T> + Send,
        work: impl Fn(&mut W, T) + Sync,
    ) {
        let first_two = [tasks.next(), tasks.next()];
        let alone = self.helpers.is_empty() || first_two[1].is_none();
        let tasks = Mutex::new(first_two.into_iter().flatten().chain(tasks));
        let next = || lock(&tasks).next();
        let job = |thread: usize| {
            let mut workspace = lock(&self.workspaces[thread]);
            while let Some(task) = next() {
                work(&mut workspace, task);
            }
        };
        if alone { job(0) } else { self.shared.run(&job) }
    }
}

impl Shared {
    /// Only one call runs at a time, because `for_each` borrows the pool mutably.
    fn run(&self, job: Job<'_>) {
        // SAFETY: helpers use the job only while counted as busy. Below, even after a panic, it is
        // withdrawn and the count is awaited before its borrow ends.
        let posted = unsafe { std::mem::transmute::<Job<'_>, Job<'static>>(job) };
        let mut state = lock(&self.state);
        (state.job, state.round, state.panicked) = (Some(posted), state.round + 1, false);
        drop(state);
        self.posted.notify_all();

        let outcome = catch_unwind(AssertUnwindSafe(|| job(0)));

        let mut state = lock(&self.state);
        state.job = None;
        while state.busy_helpers > 0 {
            state = self.finished.wait(state).unwrap_or_else(PoisonError::into_inner);
        }
        assert!(outcome.is_ok() && !state.panicked, "a compute thread panicked");
    }

    fn help(&self, thread: usize) {
        let mut state = lock(&self.state);
        let mut joined = 0;
        while !state.closing {
            let Some(job) = state.job.filter(|_| state.round != joined) else {
                state = self.posted.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            joined = state.round;
            state.busy_helpers += 1;
            drop(state);
            let outcome = catch_unwind(AssertUnwindSafe(|| job(thread)));
            state = lock(&self.state);
            state.panicked |= outcome.is_err();
            state.busy_helpers -= 1;
            if state.busy_helpers == 0 {
                self.finished.notify_one();
            }
        }
    }
}

impl<W> Drop for Pool<W> {
    fn drop(&mut self) {
        lock(&self.shared.state).closing = true;
        self.shared.posted.notify_all();
        for helper in self.helpers.drain(..) {
            // A helper catches its job's panics, so there is nothing to report.
            let _ = helper.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn every_task_runs_once() {
        let mut pool = Pool::<()>::new(4).unwrap();
        let mut counts = [0; 37];
        for _ in 0..2000 {
            pool.for_each(counts.iter_mut(), |(), count| *count += 1);
        }
        assert_eq!(counts, [2000; 37]);
    }

    #[test]
    fn a_helpers_panic_reaches_the_caller_and_the_pool_goes_on() {
        let mut pool = Pool::<()>::new(2).unwrap();
        let both = Barrier::new(2);
        let caller = std::thread::current().id();
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            pool.for_each(0..2, |(), _| {
                both.wait();
                assert_eq!(std::thread::current().id(), caller);
            });
        }));
        assert!(outcome.is_err());
        pool.for_each(0..2, |(), _| _ = both.wait());
    }
}
