//! The heartbeat, which comes from a thread of its own and says what the main thread is doing.
//! It is how the coordinator tells a rank that is slow from one that is stuck.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use coord_collective::Abort;
use coord_job::{Activity, DeviceKind, RankSpec, Report};
use coord_os::process::MainThread;

use crate::reporter::Reporter;

/// The reason for a grace period, in which a rank need show no sign of work.
#[derive(Clone, Copy, PartialEq)]
pub enum Grace {
    /// Opening the device, or copying the state to or from it.
    OwnWork,
    /// Waiting for a block, or for a checkpoint to be taken.
    Coordinator,
    /// Joining, a first step or an evaluation. A CPU rank needs no grace period for those.
    Together,
}

/// A grace period ends this long after the rank last showed any progress.
const GRACE_LIMIT: Duration = Duration::from_secs(15 * 60);

/// A step on a GPU may take this many times as long as recent ones before it counts as stuck.
const STEP_TOLERANCE: u32 = 10;
/// A pace is a mean over about this much computing.
const PACE_MEMORY: Duration = Duration::from_secs(2);

pub struct Heartbeat {
    main_thread: MainThread,
    device: DeviceKind,
    bytes_moved: Arc<AtomicU64>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    waits: u32,
    grace_periods: Vec<(Grace, Instant)>,
    /// Waits that have ended.
    progress: u64,
    /// Time spent computing and the records computed in it, the older ones counting for less.
    computed: (Duration, f64),
    /// Until then the GPU may well be working on a step, even one that was aborted.
    device_busy_until: Option<Instant>,
    longest_step: Option<Duration>,
    abort: Abort,
}

/// Ends a wait or a grace period when it is dropped.
pub struct Span(Arc<Heartbeat>, fn(&mut State));

impl Drop for Span {
    fn drop(&mut self) {
        self.1(&mut self.0.state());
    }
}

impl Heartbeat {
    pub fn start(spec: &RankSpec, reporter: Reporter) -> Result<Arc<Self>> {
        let interval = spec.supervision.beat_interval();
        let heartbeat = Arc::new(Self {
            main_thread: MainThread::current(),
            device: spec.device,
            bytes_moved: Arc::default(),
            state: Mutex::default(),
        });
        // A scheduler signals every process of a job, and the ranks must live to save it.
        let terminated = coord_os::signals::survive_scheduler()?;
        let beating = heartbeat.clone();
        std::thread::Builder::new().name("heartbeat".into()).spawn(move || {
            let mut signs = Signs::default();
            loop {
                std::thread::sleep(interval);
                reporter.report(beating.beat(&mut signs));
                if terminated.swap(false, Ordering::Relaxed) {
                    reporter.report(Report::Leaving);
                }
            }
        })?;
        Ok(heartbeat)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn waiting(self: &Arc<Self>) -> Span {
        self.state().waits += 1;
        Span(self.clone(), |state| state.waits -= 1)
    }

    pub fn grace_period(self: &Arc<Self>, grace: Grace) -> Span {
        self.state().grace_periods.push((grace, Instant::now()));
        Span(self.clone(), |state| _ = state.grace_periods.pop())
    }

    /// A collective has returned, or a block has come.
    pub fn note_progress(&self) {
        self.state().progress += 1;
    }

    pub fn begin_step(&self) {
        let mut state = self.state();
        let allowance = |step: Duration| (step * STEP_TOLERANCE).min(GRACE_LIMIT.max(2 * step));
        state.device_busy_until =
            Some(Instant::now() + state.longest_step.map_or(GRACE_LIMIT, allowance));
    }

    pub fn end_step(&self, took: Duration) {
        let mut state = self.state();
        state.longest_step = Some(took.max(state.longest_step.unwrap_or_default() * 3 / 4));
        state.device_busy_until = None;
    }

    pub fn note_pace(&self, computed: Duration, records: u32) {
        let (time, count) = &mut self.state().computed;
        let kept = (-computed.div_duration_f64(PACE_MEMORY)).exp();
        *time = time.mul_f64(kept) + computed;
        *count = *count * kept + f64::from(records);
    }

    /// `growth` is how many times as many records the rank has as before.
    pub fn begin_generation(&self, growth: f64) {
        let mut state = self.state();
        state.longest_step = state.longest_step.map(|step| step.mul_f64(growth.max(1.0)));
        state.computed = Default::default();
    }

    /// Over the ring, or into a checkpoint.
    pub fn bytes_moved(&self) -> Arc<AtomicU64> {
        self.bytes_moved.clone()
    }

    /// That of the newest generation.
    pub fn abort(&self) -> Abort {
        self.state().abort.clone()
    }

    pub fn renew_abort(&self) {
        std::mem::take(&mut self.state().abort).trigger();
    }

    fn beat(&self, before: &mut Signs) -> Report {
        // A GPU's host thread spins while it waits, so its processor time proves nothing.
        let on_cpu = self.device == DeviceKind::Cpu;
        let processor_time = if on_cpu { self.main_thread.ticks() } else { Some(0) };
        let state = self.state();
        let progress = state.progress + self.bytes_moved.load(Ordering::Relaxed);
        let progressed_at = before
            .progressed_at
            .filter(|_| progress == before.progress)
            .unwrap_or_else(Instant::now);
        let is_computing = state.waits == 0
            && processor_time.is_none_or(|_| processor_time != before.processor_time);
        let is_in_grace = state.grace_periods.iter().any(|&(grace, since)| {
            let holds = match grace {
                Grace::OwnWork => state.waits == 0,
                Grace::Coordinator => true,
                Grace::Together => !(on_cpu || state.abort.is_triggered()),
            };
            holds && since.max(progressed_at).elapsed() < GRACE_LIMIT
        });
        let is_on_gpu =
            !on_cpu && state.device_busy_until.is_some_and(|until| Instant::now() < until);
        let activity = if is_computing || is_on_gpu || is_in_grace || progress != before.progress {
            Activity::Working
        } else if state.waits > 0 {
            Activity::Waiting
        } else {
            Activity::Stuck
        };
        *before = Signs { progress, progressed_at: Some(progressed_at), processor_time };
        let (time, records) = state.computed;
        Report::Beat { activity, pace: (records > 0.0).then(|| time.div_f64(records)) }
    }
}

#[derive(Default)]
struct Signs {
    progress: u64,
    progressed_at: Option<Instant>,
    /// `None` where the system does not tell, and then the rank has the benefit of the doubt.
    processor_time: Option<u64>,
}
