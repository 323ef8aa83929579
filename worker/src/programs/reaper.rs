//! The small process between a worker and a user's program. Linux hands it every orphan below it,
//! so it can end them all, also those in sessions of their own, and also when the worker is killed.

use std::collections::BTreeSet;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::Result;
use coord_proto::wire::from_programs::Message;
use coord_proto::wire::{FromPrograms, Invocation, ProgramExit, ProgramSignal};
use rustix::fs::Mode;
use rustix::process::{self, Pid, Signal, WaitOptions};
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{bytes_of, clock, descendants, path_from};
use crate::process::read_frame;

/// Not `coord…`, so that killing the workers by name leaves it to clear up.
pub const NAME: &str = "rank-reaper";
/// For what a program leaves behind when it exits by itself.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// A process may fork just as it is killed.
const KILL_AGAIN_AFTER: Duration = Duration::from_millis(20);

/// The whole of the reaper, whose standard input is a socket to its worker.
pub async fn reap() -> Result<()> {
    let _ = std::fs::write("/proc/self/comm", NAME);
    process::set_child_subreaper(Some(process::getpid()))?;
    // Schedulers send these to every process of a job. They are caught and not ignored, because
    // the program would inherit that.
    let caught = [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT, Signal::USR1, Signal::USR2];
    let _caught = caught.map(|caught| signal(SignalKind::from_raw(caught.as_raw())));
    let socket = std::os::unix::net::UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    socket.set_nonblocking(true)?;
    let (mut orders, mut reports) = UnixStream::from_std(socket)?.into_split();
    let mut deaths = signal(SignalKind::child())?;
    let pid = match spawn(read_frame(&mut orders).await?) {
        Ok(pid) => pid,
        Err(error) => {
            let failure = Some(format!("it could not be started: {error}"));
            let exit = ProgramExit { failure, at: clock(), ..ProgramExit::default() };
            report(&mut reports, Message::Exited(exit)).await;
            return Ok(());
        }
    };
    report(&mut reports, Message::Started(pid.as_raw_nonzero().get() as u32)).await;
    let mut tree = ProcessTree { program: Some(pid), ..ProcessTree::default() };
    let mut signals = receive(orders);
    let mut order = None;
    // A death that came before an order is always seen before it.
    while tree.reap_exited(&mut reports).await {
        if let Some(order) = order.take() {
            tree.obey(order);
        }
        tokio::select! {
            _ = deaths.recv() => {}
            Some(received) = signals.recv() => order = Some(received),
            () = tokio::time::sleep_until(tree.kill_at.unwrap_or_else(Instant::now)),
                if tree.kill_at.is_some() => tree.kill_all(),
        }
    }
    for path in tree.left_open {
        report(&mut reports, Message::LeftOpen(bytes_of(path))).await;
    }
    Ok(())
}

/// The worker's orders, of which the last, when it has gone, is to kill.
fn receive(mut socket: OwnedReadHalf) -> mpsc::UnboundedReceiver<ProgramSignal> {
    let (sender, receiver) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        while let Ok(signal) = read_frame(&mut socket).await {
            let _ = sender.send(signal);
        }
        let _ = sender.send(ProgramSignal { number: Signal::KILL.as_raw(), ends: true });
    });
    receiver
}

async fn report(socket: &mut OwnedWriteHalf, message: Message) {
    let report = FromPrograms { rank: 0, message: Some(message) };
    let _ = socket.write_all(&coord_proto::frame(&report)).await;
}

fn spawn(invocation: Invocation) -> io::Result<Pid> {
    let mut command = Command::new(path_from(&invocation.program));
    command.args(invocation.arguments.iter().map(|argument| path_from(argument)));
    let folder = path_from(&invocation.working_folder);
    command.current_dir(&folder).env("PWD", folder).stdin(Stdio::null());
    let variables = invocation.environment.unwrap_or_default().fixed;
    command.envs(variables.iter().map(|(name, value)| (name, path_from(value))));
    session::detach(&mut command);
    if let Some(mask) = invocation.umask {
        process::umask(Mode::from_raw_mode(mask as _));
    }
    Ok(Pid::from_child(&command.spawn()?))
}

#[derive(Default)]
struct ProcessTree {
    /// Until it has exited. It leads a process group.
    program: Option<Pid>,
    was_told: bool,
    kill_at: Option<Instant>,
    /// What was open for writing when the program was told to end.
    open_when_told: BTreeSet<PathBuf>,
    /// Files whose writers our signals have ended.
    left_open: BTreeSet<PathBuf>,
}

impl ProcessTree {
    /// Returns whether any descendant is left.
    async fn reap_exited(&mut self, reports: &mut OwnedWriteHalf) -> bool {
        let mut exited = None;
        let is_any_left = loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if Some(pid) == self.program => {
                    let status = ExitStatus::from_raw(status.as_raw());
                    let failure = (!status.success()).then(|| status.to_string());
                    if !status.success() {
                        self.left_open.append(&mut self.open_when_told);
                    }
                    // A shell passes on its child's death as 128 plus the signal.
                    let has_died = status.code().is_none_or(|code| code > 128);
                    let was_killed = has_died && !self.was_told;
                    let exit =
                        ProgramExit { failure, at: clock(), was_told: self.was_told, was_killed };
                    report(reports, Message::Exited(exit)).await;
                    exited = self.program.take();
                }
                Ok(Some(_)) => {}
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
        if is_any_left && let Some(group) = exited {
            self.terminate_leftovers(group);
        }
        is_any_left
    }

    /// A shell may die at once of the signal that has its child save a checkpoint. That child is
    /// not signalled twice, and keeps its whole grace period.
    fn terminate_leftovers(&mut self, group: Pid) {
        let has_been_told = |pid| self.was_told && process::getpgid(Some(pid)) == Ok(group);
        for pid in descendants::own().into_iter().filter(|&pid| !has_been_told(pid)) {
            let _ = process::kill_process(pid, Signal::TERM);
        }
        if !self.was_told {
            self.kill_at = Some(Instant::now() + LEFTOVER_GRACE);
        }
    }

    fn obey(&mut self, ProgramSignal { number, ends }: ProgramSignal) {
        self.was_told |= ends;
        match (Signal::from_named_raw(number), self.program) {
            (Some(Signal::KILL), _) => self.kill_all(),
            (Some(signal), Some(pid)) if ends => {
                self.open_when_told = descendants::files_being_written();
                let _ = process::kill_process_group(pid, signal);
                // A process that is stopped would not act on it.
                let _ = process::kill_process_group(pid, Signal::CONT);
            }
            (Some(signal), Some(pid)) => _ = process::kill_process(pid, signal),
            _ => {}
        }
    }

    fn kill_all(&mut self) {
        self.left_open.extend(descendants::files_being_written());
        for pid in descendants::own() {
            let _ = process::kill_process(pid, Signal::KILL);
        }
        self.kill_at = Some(Instant::now() + KILL_AGAIN_AFTER);
    }
}

mod session {
    //! What must happen between `fork` and `exec`, for which there is no safe call.
    #![allow(unsafe_code)]

    use std::os::unix::process::CommandExt;
    use std::process::Command;

    use rustix::process::{self, Signal};

    /// Gives the program a session of its own, as torchrun does, and has it die with the reaper.
    pub fn detach(command: &mut Command) {
        let in_child = || {
            process::setsid()?;
            Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor takes a lock.
        unsafe { command.pre_exec(in_child) };
    }
}
