//! The task that owns the worker's job. The gRPC calls reach it through it alone.

use std::sync::Arc;
use std::time::Duration;

use coord_job::StallFreeClock;
use coord_proto::wire::{BlockKey, Open, ToWorker};
use tokio::sync::{mpsc, oneshot};

use crate::Shutdown;
use crate::host::Host;
use crate::job::Job;
use crate::process::{Event, Events};
use crate::replies::Replies;

const TICK: Duration = Duration::from_millis(50);
/// How soon a state folder that was emptied is locked again, and the cache notices a fuller disk.
const UPKEEP_INTERVAL: Duration = Duration::from_millis(250);
/// Long enough for the last answers to leave, before a worker that retires exits.
const RETIREMENT_DELAY: Duration = Duration::from_secs(1);

/// A coordinator that is heard this long after a dismissal was asked for is alive.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// Takes any error in saving, or the reason why the ranks stay.
type Dismissed = oneshot::Sender<Result<Option<String>, String>>;

pub enum Call {
    /// `stream` numbers the calls to `Attach`.
    Attach {
        open: Open,
        stream: u64,
        replies: Replies,
        answer: oneshot::Sender<Result<(), Denial>>,
    },
    Request {
        stream: u64,
        request: ToWorker,
    },
    /// One that the worker has read itself.
    Block {
        attachment: String,
        key: BlockKey,
        records: Vec<u8>,
    },
    StreamEnded {
        stream: u64,
        why: String,
    },
    /// Answered once the job has no orphans here, or has shown that it has a coordinator.
    Dismiss {
        job: String,
        done: Dismissed,
    },
    Shutdown(Shutdown),
}

pub struct Denial {
    pub reason: String,
    /// The ranks in the way are already saving and exiting.
    pub will_pass: bool,
}

pub struct Supervisor {
    host: Arc<Host>,
    events: Events,
    job: Option<Job>,
    stream: u64,
    /// With the time at which each was asked for, while the job may still have a coordinator.
    doubtful_dismissals: Vec<(Duration, Dismissed)>,
    dismissals: Vec<Dismissed>,
    stopping: bool,
    retiring: bool,
}

impl Supervisor {
    /// Returns once it has been told to stop and no rank is left.
    pub async fn run(host: Arc<Host>, calls: mpsc::Receiver<Call>) {
        let (events, from_processes) = mpsc::channel(64);
        let supervisor = Self {
            host,
            events,
            job: None,
            stream: 0,
            doubtful_dismissals: vec![],
            dismissals: vec![],
            stopping: false,
            retiring: false,
        };
        supervisor.serve(calls, from_processes).await;
    }

    async fn serve(
        mut self,
        mut calls: mpsc::Receiver<Call>,
        mut events: mpsc::Receiver<(u32, Event)>,
    ) {
        let mut ticks = tokio::time::interval(TICK);
        ticks.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut upkeep = tokio::time::interval(UPKEEP_INTERVAL);
        upkeep.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut clock = StallFreeClock::start();
        self.note_metrics();
        while !(self.stopping && self.job.is_none()) {
            tokio::select! {
                Some(call) = calls.recv() => self.on_call(call, clock.now()),
                Some((slot, event)) = events.recv() => if let Some(job) = &mut self.job {
                    job.on_process_event(slot, event, clock.now());
                },
                _ = ticks.tick(), if self.job.is_some() => {}
                // It would keep the delay below from ever passing.
                _ = upkeep.tick(), if !self.retiring || self.job.is_some() => {
                    self.host.cache().make_space(0);
                    self.job.iter_mut().for_each(Job::restore_files);
                }
                () = tokio::time::sleep(RETIREMENT_DELAY), if self.retiring && self.job.is_none() => return,
            }
            self.job.iter_mut().for_each(|job| job.advance(clock.now()));
            self.settle_dismissals(clock.now());
            if let Some(job) = self.job.take_if(|job| job.is_over()) {
                job.close();
                self.doubtful_dismissals.clear();
                self.host.cache().note_job_ended();
            }
            self.note_metrics();
        }
    }

    /// Only orphans are dismissed. Whoever asks may be looking at a copy of the job's folder.
    fn settle_dismissals(&mut self, now: Duration) {
        let Some(job) = &mut self.job else { return };
        match job.coordinator_heard_at() {
            Some(heard) => {
                let is_refuted = |(asked, _): &mut (Duration, _)| heard > *asked + LAST_WORDS;
                for (_, done) in self.doubtful_dismissals.extract_if(.., is_refuted) {
                    let _ =
                        done.send(Err(format!("they belong to {}, which is running", job.owner)));
                }
            }
            None if self.doubtful_dismissals.is_empty() => {}
            None => {
                job.wind_down(now);
                self.dismissals.extend(self.doubtful_dismissals.drain(..).map(|(_, done)| done));
            }
        }
        if !job.is_winding_down() {
            self.dismissals.drain(..).for_each(|done| drop(done.send(Ok(job.save_error.clone()))));
        }
    }

    fn note_metrics(&self) {
        crate::metrics::note(|it| {
            it.has_job = self.job.is_some();
            it.has_coordinator = self.job.as_ref().is_some_and(|job| job.attachment().is_some());
            it.cache_bytes = self.host.cache().used();
        });
    }

    fn on_call(&mut self, call: Call, now: Duration) {
        match (call, &mut self.job) {
            (Call::Attach { open, stream, replies, answer }, _) => {
                let admitted = self.admit(&open, now).map(|job| job.attach(open, replies, now));
                if admitted.is_ok() {
                    self.stream = stream;
                }
                let _ = answer.send(admitted);
            }
            (Call::Request { stream, request }, Some(job)) if stream == self.stream => {
                if let Err(error) = job.on_request(request, now) {
                    job.detach(&format!("{error:#}"), now);
                }
            }
            (Call::Block { attachment, key, records }, Some(job))
                if job.attachment() == Some(&attachment) =>
            {
                job.on_block(key, records)
            }
            (Call::StreamEnded { stream, why }, Some(job)) if stream == self.stream => {
                job.detach(&why, now)
            }
            (Call::Dismiss { job: id, done }, Some(job)) if job.id == id => {
                self.doubtful_dismissals.push((now, done));
            }
            (Call::Shutdown(Shutdown::WhenIdle), _) => self.retiring = true,
            (Call::Shutdown(how), job) => {
                self.stopping = true;
                job.iter_mut().for_each(|job| job.leave(how == Shutdown::Drain, now));
            }
            _ => {}
        }
    }

    fn admit(&mut self, open: &Open, now: Duration) -> Result<&mut Job, Denial> {
        let denial = |reason, will_pass| Err(Denial { reason, will_pass });
        if self.stopping {
            return denial("the worker is stopping".into(), false);
        }
        let job = match &mut self.job {
            Some(job) => job,
            vacant => {
                return match Job::open(open, self.host.clone(), self.events.clone()) {
                    Ok(job) => Ok(vacant.insert(job)),
                    Err(error) => denial(format!("{error:#}"), false),
                };
            }
        };
        let busy = format!("the worker is busy with {}", job.owner);
        if job.has_programs() && job.attachment().is_none_or(|it| it == open.attachment) {
            job.detach("it has connected again", now);
            return denial(format!("{busy}, whose programs are being ended. Try again soon"), true);
        }
        match job.attachment() {
            Some(attachment) if attachment == open.attachment => Ok(job),
            Some(_) => {
                denial(format!("{busy}. Wait for that job, or end it with `coord stop`"), false)
            }
            None if job.id == open.job => Ok(job),
            // The orphans' folder now holds another job, so nobody will come for them.
            None if job.owner == open.owner || job.is_winding_down() => {
                job.wind_down(now);
                denial(
                    format!("{busy}, whose ranks are saving and exiting. Launch again soon"),
                    true,
                )
            }
            None => {
                let left = job.lease_left(now).unwrap_or_default().as_secs();
                let reason = format!(
                    "{busy}, whose ranks wait {left} s more for their coordinator. Launch that job again, or end it with `coord stop`"
                );
                denial(reason, false)
            }
        }
    }
}
