//! The ranks of `coord run` on this host: a user's own program, each under a reaper.

mod descendants;
mod environment;
mod folders;
mod numbering;
mod prepare;
mod rank;
mod reaper;
mod service;

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use coord_proto::wire::from_programs::Message;
use coord_proto::wire::{
    ClockReading, FromPrograms, ProgramSignal, ToPrograms, from_worker, to_programs,
};
use coord_transport::tree;
use rustix::process::Signal;

use crate::host::Host;
use crate::replies::Replies;
use crate::store::Store;
pub use folders::ProgramFolders;
use rank::Rank;
pub use reaper::reap;
pub use service::server;

#[derive(Default)]
pub struct Programs {
    /// Until their last descendant has gone.
    ranks: Vec<Rank>,
    orphan_grace: Duration,
    kill_at: Option<Duration>,
}

impl Programs {
    pub fn on_request(
        &mut self,
        request: ToPrograms,
        host: &Host,
        store: &Store,
        replies: &Replies,
    ) -> Result<()> {
        match request.message.context("the coordinator's message is of an unknown kind")? {
            to_programs::Message::Start(start) => {
                self.orphan_grace = Duration::from_millis(start.orphan_grace_ms);
                let reporter = Reporter { rank: start.rank, replies: replies.clone() };
                self.ranks.extend(Rank::start(start, host, store, reporter));
            }
            to_programs::Message::Signal(signal) => self.signal(signal),
            to_programs::Message::Shown(rank) => {
                self.ranks.iter().rfind(|it| it.number == rank).inspect(|it| it.note_shown());
            }
            to_programs::Message::ReadClock(asked_at) => {
                let reading = ClockReading { asked_at, read: clock() };
                Reporter { rank: 0, replies: replies.clone() }.send(Message::Clock(reading));
            }
        }
        Ok(())
    }

    fn signal(&self, signal: ProgramSignal) {
        self.ranks.iter().for_each(|rank| rank.signal(signal));
    }

    /// The coordinator is gone or done, and a user's program cannot be taken over by another.
    pub fn abandon(&mut self, now: Duration) {
        if !self.is_empty() && self.kill_at.is_none() {
            self.kill_at = Some(now + self.orphan_grace);
            self.ranks.iter().for_each(Rank::stop_holding_output);
            self.signal(ProgramSignal { number: Signal::TERM.as_raw(), ends: true });
        }
    }

    pub fn advance(&mut self, now: Duration) {
        self.ranks.retain(|rank| !rank.is_gone());
        if self.kill_at.take_if(|at| now >= *at || self.ranks.is_empty()).is_some() {
            self.signal(ProgramSignal { number: Signal::KILL.as_raw(), ends: true });
        }
    }

    pub fn is_empty(&self) -> bool {
        self.ranks.iter().all(Rank::is_gone)
    }
}

/// Where one rank's events go.
struct Reporter {
    rank: u32,
    replies: Replies,
}

impl Reporter {
    fn send(&self, message: Message) {
        let event = FromPrograms { rank: self.rank, message: Some(message) };
        self.replies.send(0, from_worker::Message::Programs(event));
    }
}

/// The wall clock, since a reaper and a file's time must be read against it too.
fn clock() -> u64 {
    tree::nanos(SystemTime::now())
}

fn path_from(bytes: &[u8]) -> PathBuf {
    coord_os::files::name_from(bytes).into()
}

fn bytes_of(path: impl AsRef<Path>) -> Vec<u8> {
    path.as_ref().as_os_str().as_encoded_bytes().into()
}
