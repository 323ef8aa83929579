//! The ways in which a user interrupts a job: signals, and `coord stop`.

use std::time::Duration;

use anyhow::Result;
use coord_os::signals::{Signal, SignalKind, hangup_is_fatal, signal};
use tokio::time::Interval;

use crate::{JobFolder, Location, STOP_FILE};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

#[derive(PartialEq)]
pub enum Interruption {
    Save,
    /// Comes once at most.
    Stop,
    /// Ctrl-C while stopping.
    Abort,
}

pub struct Interruptions {
    interrupt: Signal,
    terminate: Signal,
    hangup: Option<Signal>,
    save: Signal,
    folder: Location,
    polls: Interval,
    stopping: bool,
    stop_signal: SignalKind,
}

impl Interruptions {
    pub fn listen(folder: &JobFolder) -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: hangup_is_fatal().then(|| signal(SignalKind::hangup())).transpose()?,
            save: signal(SignalKind::user_defined1())?,
            folder: folder.location(),
            polls: coord_os::runtime::every(POLL_INTERVAL),
            stopping: false,
            stop_signal: SignalKind::terminate(),
        })
    }

    /// Completes when a stop is asked for. It is for the time before there is anything to save.
    pub async fn stop(&mut self) {
        while self.next().await != Interruption::Stop {}
    }

    /// The signal that asked for the stop. `coord stop` counts as SIGTERM.
    pub fn stop_signal(&self) -> SignalKind {
        self.stop_signal
    }

    pub async fn next(&mut self) -> Interruption {
        loop {
            let stop_signal = tokio::select! {
                _ = self.save.recv() => return Interruption::Save,
                _ = self.interrupt.recv() => if self.stopping { return Interruption::Abort } else { Some(SignalKind::interrupt()) },
                _ = self.terminate.recv() => Some(SignalKind::terminate()),
                Some(()) = async { self.hangup.as_mut()?.recv().await } => Some(SignalKind::hangup()),
                _ = self.polls.tick() => self.folder.path().join(STOP_FILE).exists().then(SignalKind::terminate),
            };
            if let Some(signal) = stop_signal
                && !std::mem::replace(&mut self.stopping, true)
            {
                self.stop_signal = signal;
                return Interruption::Stop;
            }
        }
    }
}
