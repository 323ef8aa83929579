//! The heartbeat, which comes from a thread of its own and says what the main thread is doing.
//! It is how the coordinator tells a rank that is slow from one that is stuck.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use coord_collective::Abort;
use coord_job::{Activity, Assignment, DeviceKind, Report};
use signal_hook::consts::{SIGTERM, SIGUSR1};

use crate::link::Reporter;

/// Why a rank may show no sign of work for a while.
#[derive(Clone, Copy, PartialEq)]
pub enum Excuse {
    /// Opening the device, or copying the state to or from it.
    OwnWork,
    /// Waiting for a block, or for a checkpoint to be taken.
    Coordinator,
    /// Joining, a first step or an evaluation. A CPU rank needs no excuse for those.
    Together,
}

/// No excuse holds for longer.
const EXCUSE_LIMIT: Duration = Duration::from_secs(15 * 60);

/// A pace is a mean over about this much computing.
const PACE_MEMORY: Duration = Duration::from_secs(2);

pub struct Pulse {
    device: DeviceKind,
    bytes_moved: Arc<AtomicU64>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    waits: u32,
    excuses: Vec<(Excuse, Instant)>,
    /// Waits that have ended.
    progress: u64,
    /// Time spent computing and the records computed in it, the older ones counting for less.
    computed: (Duration, f64),
    abort: Abort,
}

/// Ends a wait or an excuse when it is dropped.
pub struct Span(Arc<Pulse>, fn(&mut State));

impl Drop for Span {
    fn drop(&mut self) {
        self.1(&mut self.0.state());
    }
}

impl Pulse {
    pub fn start(assignment: &Assignment, reporter: Reporter) -> Result<Arc<Self>> {
        let (device, interval) = (assignment.device, assignment.supervision.beat_interval());
        let pulse = Arc::new(Self { device, bytes_moved: Arc::default(), state: Mutex::default() });
        // A scheduler signals every process of a job, and the ranks must live to save it.
        let terminated = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(SIGTERM, terminated.clone())?;
        signal_hook::flag::register(SIGUSR1, Arc::default())?;
        let beating = pulse.clone();
        std::thread::Builder::new().name("pulse".into()).spawn(move || {
            let mut signs = Signs::default();
            loop {
                std::thread::sleep(interval);
                reporter.report(beating.beat(&mut signs));
                if terminated.swap(false, Ordering::Relaxed) {
                    reporter.report(Report::Leaving);
                }
            }
        })?;
        Ok(pulse)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn waiting(self: &Arc<Self>) -> Span {
        self.state().waits += 1;
        Span(self.clone(), |state| state.waits -= 1)
    }

    pub fn excuse(self: &Arc<Self>, excuse: Excuse) -> Span {
        self.state().excuses.push((excuse, Instant::now()));
        Span(self.clone(), |state| _ = state.excuses.pop())
    }

    /// A collective has returned, or a block has come.
    pub fn note_progress(&self) {
        self.state().progress += 1;
    }

    pub fn note_step(&self, computed: Duration, records: u32) {
        let (time, count) = &mut self.state().computed;
        let kept = (-computed.div_duration_f64(PACE_MEMORY)).exp();
        (*time, *count) = (time.mul_f64(kept) + computed, *count * kept + f64::from(records));
    }

    pub fn forget_pace(&self) {
        self.state().computed = Default::default();
    }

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
        let processor_time = if on_cpu { main_thread_ticks() } else { Some(0) };
        let state = self.state();
        let progress = state.progress + self.bytes_moved.load(Ordering::Relaxed);
        let now = Signs { progress, processor_time };
        let is_computing = state.waits == 0
            && processor_time.is_none_or(|_| processor_time != before.processor_time);
        let is_excused = state.excuses.iter().any(|&(excuse, since)| {
            let holds = excuse != Excuse::Together || !(on_cpu || state.abort.is_triggered());
            holds && since.elapsed() < EXCUSE_LIMIT
        });
        let activity = if is_computing || is_excused || progress != before.progress {
            Activity::Working
        } else if state.waits > 0 {
            Activity::Waiting
        } else {
            Activity::Stuck
        };
        *before = now;
        let (time, records) = state.computed;
        Report::Beat { activity, pace: (records > 0.0).then(|| time.div_f64(records)) }
    }
}

#[derive(Default)]
struct Signs {
    progress: u64,
    processor_time: Option<u64>,
}

/// `None` where the system does not tell, and then the rank has the benefit of the doubt.
fn main_thread_ticks() -> Option<u64> {
    let stat =
        std::fs::read_to_string(format!("/proc/self/task/{}/stat", std::process::id())).ok()?;
    // User and system time are the 12th and 13th fields after the program's name.
    stat.rsplit_once(')')?
        .1
        .split_whitespace()
        .skip(11)
        .take(2)
        .map(|ticks| ticks.parse::<u64>().ok())
        .sum()
}
