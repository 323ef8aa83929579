//! The worker's side of one rank: its reaper, and its output.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use coord_os::process::own_program;
use coord_proto::wire::from_programs::Message;
use coord_proto::wire::{
    Empty, Environment, FromPrograms, Invocation, ProgramExit, ProgramOutput, ProgramSignal,
    StartProgram,
};
use coord_transport::tree;
use rustix::process::{Signal, kill_process};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf, pipe};
use tokio::process::Child;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinHandle;

use super::environment::{self, ERROR_FILE_VARIABLE};
use super::{Reporter, bytes_of, clock, descendants, reaper};
use crate::REAPER_SUBCOMMAND;
use crate::host::Host;
use crate::process::{read_frame, spawn_connected};
use crate::store::Store;

const CHUNK_BYTES: usize = 64 << 10;
/// Chunks that the coordinator has yet to show. Beyond them the rank waits, and no other does.
const WINDOW: usize = 8;
/// Chunks in the largest pipe that Linux gives a user.
const PIPE_CHUNKS: usize = 16;
const SWEEP_INTERVAL: Duration = Duration::from_millis(20);

pub struct Rank {
    pub number: u32,
    signals: mpsc::UnboundedSender<ProgramSignal>,
    window: Arc<Semaphore>,
    task: JoinHandle<()>,
}

impl Rank {
    /// A rank that cannot be started is reported as one that failed.
    pub fn start(
        start: StartProgram,
        host: &Host,
        store: &Store,
        reporter: Reporter,
    ) -> Option<Self> {
        let (signals, queued) = mpsc::unbounded_channel();
        let number = start.rank;
        let window = Arc::new(Semaphore::new(WINDOW));
        match store.folder().and_then(|folder| Reaper::spawn(start, host, &folder)) {
            Ok(reaper) => {
                let task = tokio::spawn(reaper.attend(queued, window.clone(), reporter));
                Some(Self { number, signals, window, task })
            }
            Err(error) => {
                reporter.send(failure(format!("it could not be started: {error:#}")));
                reporter.send(Message::Gone(Empty {}));
                None
            }
        }
    }

    pub fn signal(&self, signal: ProgramSignal) {
        let _ = self.signals.send(signal);
    }

    pub fn note_shown(&self) {
        self.window.add_permits(1);
    }

    /// Nobody will show it, so from now on it is dropped.
    pub fn stop_holding_output(&self) {
        self.window.close();
    }

    pub fn is_gone(&self) -> bool {
        self.task.is_finished()
    }
}

fn failure(how: String) -> Message {
    let exit = ProgramExit { failure: Some(how), at: clock(), was_told: false, was_killed: true };
    Message::Exited(exit)
}

struct Reaper {
    child: Child,
    socket: (OwnedReadHalf, OwnedWriteHalf),
    pipes: [Pipe; 2],
    invocation: Invocation,
    error_file: PathBuf,
}

impl Reaper {
    fn spawn(mut start: StartProgram, host: &Host, job_folder: &Path) -> Result<Self> {
        host.check_gpus(&start.gpus)?;
        let mut invocation = start.invocation.take().context("no program is given")?;
        let sent = invocation.environment.unwrap_or_default();
        let (fixed, error_file) = environment::of_rank(sent, &start, job_folder)?;
        invocation.environment = Some(Environment { fixed, ..Environment::default() });
        let mut command = own_program();
        command.arg0(reaper::NAME).arg(REAPER_SUBCOMMAND);
        let (mut child, socket) = spawn_connected(command)?;
        let stdout = child.stdout.take().expect("it is piped").into_owned_fd()?;
        let stderr = child.stderr.take().expect("it is piped").into_owned_fd()?;
        let pipes = [Pipe::new(stdout, false)?, Pipe::new(stderr, true)?];
        Ok(Self { child, socket, pipes, invocation, error_file })
    }

    async fn attend(
        self,
        signals: mpsc::UnboundedReceiver<ProgramSignal>,
        window: Arc<Semaphore>,
        reporter: Reporter,
    ) {
        let Self { mut child, socket: (reports, orders), pipes, invocation, error_file } = self;
        crate::metrics::note(|it| it.ranks_started += 1);
        let in_the_background = async {
            let [stdout, stderr] = pipes.each_ref().map(|pipe| pipe.forward(&window, &reporter));
            let _ = tokio::join!(stdout, stderr, instruct(orders, invocation, signals));
            std::future::pending().await
        };
        let has_exited = tokio::select! {
            has_exited = listen(reports, &pipes, &error_file, &reporter) => has_exited,
            never = in_the_background => never,
        };
        let status = child.wait().await;
        pipes.iter().for_each(|pipe| pipe.drain(&reporter));
        if !has_exited {
            let how = status.as_ref().map_or_else(ToString::to_string, ToString::to_string);
            reporter.send(failure(format!("the process that watched it ended with {how}")));
        }
        if !status.is_ok_and(|status| status.success()) {
            sweep(&error_file).await;
        }
        crate::metrics::note(|it| it.ranks_ended += 1);
        reporter.send(Message::Gone(Empty {}));
    }
}

/// Closing the socket, as the worker's death does, has the reaper kill everything.
async fn instruct(
    mut socket: OwnedWriteHalf,
    invocation: Invocation,
    mut signals: mpsc::UnboundedReceiver<ProgramSignal>,
) -> Result<()> {
    socket.write_all(&coord_proto::frame(&invocation)).await?;
    while let Some(signal) = signals.recv().await {
        socket.write_all(&coord_proto::frame(&signal)).await?;
    }
    Ok(())
}

/// Returns, once the reaper has ended, whether it told of the program's exit.
async fn listen(
    mut socket: OwnedReadHalf,
    pipes: &[Pipe],
    error_file: &Path,
    reporter: &Reporter,
) -> bool {
    let mut has_exited = false;
    while let Ok(FromPrograms { message: Some(mut message), .. }) = read_frame(&mut socket).await {
        if let Message::Exited(exit) = &mut message {
            pipes.iter().for_each(|pipe| pipe.drain(reporter));
            // An exception comes well before the exit, which waits for Python to wind up.
            let raised = error_file.metadata().and_then(|file| file.modified());
            exit.at = raised.map_or(exit.at, |raised| tree::nanos(raised).min(exit.at));
            has_exited = true;
        }
        reporter.send(message);
    }
    has_exited
}

/// The descendants of a reaper that was killed are known only by what they inherited.
async fn sweep(error_file: &Path) {
    let mark = [ERROR_FILE_VARIABLE.as_bytes(), &bytes_of(error_file)].join(&b'=');
    let kill = |pid: &_| kill_process(*pid, Signal::KILL).is_ok();
    while descendants::marked_with(&mark).into_iter().filter(kill).count() > 0 {
        tokio::time::sleep(SWEEP_INTERVAL).await;
    }
}

struct Pipe {
    receiver: pipe::Receiver,
    is_stderr: bool,
}

impl Pipe {
    fn new(end: OwnedFd, is_stderr: bool) -> Result<Self> {
        Ok(Self { receiver: pipe::Receiver::from_owned_fd(end)?, is_stderr })
    }

    async fn forward(&self, window: &Semaphore, reporter: &Reporter) -> std::io::Result<()> {
        let mut buffer = vec![0; CHUNK_BYTES];
        loop {
            self.receiver.readable().await?;
            let permit = window.acquire().await;
            match (self.receiver.try_read(&mut buffer), permit) {
                (Ok(0), _) => return Ok(()),
                (Ok(count), Ok(permit)) => {
                    permit.forget();
                    self.pass_on(&buffer[..count], reporter);
                }
                (Ok(_), Err(_)) => tokio::task::yield_now().await,
                (Err(error), _) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                (Err(error), _) => return Err(error),
            }
        }
    }

    /// Passes on what is there now, whatever the window: last words must not wait for a terminal.
    fn drain(&self, reporter: &Reporter) {
        let mut buffer = vec![0; CHUNK_BYTES];
        for _ in 0..PIPE_CHUNKS {
            let Ok(count @ 1..) = rustix::io::read(&self.receiver, &mut buffer[..]) else { return };
            self.pass_on(&buffer[..count], reporter);
        }
    }

    fn pass_on(&self, data: &[u8], reporter: &Reporter) {
        let output = ProgramOutput { is_stderr: self.is_stderr, data: data.into() };
        reporter.send(Message::Output(output));
    }
}
