//! Supervises one child process: its control socket, its output and its end.

use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;
use coord_os::channel::{self, FromChild, ToChild};
use coord_os::process::{own_executable, set_apart};
use coord_proto::wire::from_worker::Message;
use coord_proto::wire::{Exited, FromWorker, ToRank};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

/// A longer line of output is passed on in pieces.
const MAX_LINE_BYTES: u64 = 16 << 10;
/// For the last words of a process that has ended, whose pipes a descendant may hold open.
const LAST_WORDS_DEADLINE: Duration = Duration::from_secs(1);

/// The executable that is running, even after an upgrade has replaced its file: a worker and its
/// ranks must be of one release. Its path is preferred, since that gives a process its name.
pub fn own_program() -> Command {
    let path = std::env::current_exe().ok().filter(|path| path.exists());
    Command::new(path.unwrap_or_else(own_executable))
}

/// The child has a private channel to us, and its output is piped.
pub fn spawn_connected(mut command: Command) -> Result<(Child, (FromChild, ToChild))> {
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    // It ends only as we decide.
    set_apart(&mut command);
    Ok(channel::spawn(command)?)
}

pub struct Process {
    pub pid: u32,
    /// Dropping this kills the process.
    inbox: Option<mpsc::UnboundedSender<ToRank>>,
}

/// Where one process's reports, output and exit go.
#[derive(Clone)]
pub struct Outlet {
    pub slot: u32,
    pub events: mpsc::Sender<FromWorker>,
}

impl Outlet {
    async fn send(&self, message: Message) {
        let _ = self.events.send(FromWorker { slot: self.slot, message: Some(message) }).await;
    }
}

impl Process {
    pub fn spawn(mut command: Command, outlet: Outlet) -> Result<Self> {
        command.kill_on_drop(true);
        let (mut child, (reports, mut commands)) = spawn_connected(command)?;
        let pid = child.id().expect("the child was not yet waited for");
        crate::metrics::note(|it| it.ranks_started += 1);
        let (stdout, stderr) = (child.stdout.take(), child.stderr.take());
        let (inbox, mut queued) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut forwarding = std::pin::pin!(async {
                let _ = tokio::join!(
                    forward_reports(reports, &outlet),
                    forward_lines(stdout.expect("it is piped"), &outlet),
                    forward_lines(stderr.expect("it is piped"), &outlet),
                );
            });
            let ending = async {
                tokio::select! {
                    _ = child.wait() => {}
                    () = deliver(&mut queued, &mut commands) => drop(child.start_kill()),
                }
                child.wait().await
            };
            let mut ending = std::pin::pin!(ending);
            let status = tokio::select! {
                () = &mut forwarding => ending.await,
                status = &mut ending => {
                    let _ = tokio::time::timeout(LAST_WORDS_DEADLINE, forwarding).await;
                    status
                }
            };
            crate::metrics::note(|it| it.ranks_ended += 1);
            let how = status.map_or_else(|error| error.to_string(), |status| status.to_string());
            outlet.send(Message::Exited(Exited { how, last_output: vec![] })).await;
        });
        Ok(Self { pid, inbox: Some(inbox) })
    }

    /// What is sent to a process that has ended is dropped.
    pub fn send(&self, message: ToRank) {
        let _ = self.inbox.as_ref().map(|inbox| inbox.send(message));
    }

    /// Its end is reported like any other.
    pub fn kill(&mut self) {
        self.inbox = None;
    }
}

/// Returns when the inbox is dropped, even if the process has stopped reading.
async fn deliver(queued: &mut mpsc::UnboundedReceiver<ToRank>, socket: &mut ToChild) {
    let mut unsent = std::collections::VecDeque::new();
    loop {
        tokio::select! {
            message = queued.recv() => match message {
                Some(message) => unsent.extend(coord_proto::frame(&message)),
                None => return,
            },
            written = socket.write(unsent.as_slices().0), if !unsent.is_empty() => {
                unsent.drain(..written.unwrap_or(unsent.len()));
            }
        }
    }
}

async fn forward_reports(socket: FromChild, outlet: &Outlet) -> Result<()> {
    let mut socket = BufReader::new(socket);
    loop {
        outlet.send(Message::Report(read_frame(&mut socket).await?)).await;
    }
}

pub async fn read_frame<T: prost::Message + Default>(
    socket: &mut (impl AsyncRead + Unpin),
) -> Result<T> {
    let mut header = [0; 4];
    socket.read_exact(&mut header).await?;
    let mut body = coord_proto::frame_body(header)?;
    socket.read_exact(&mut body).await?;
    Ok(T::decode(&body[..])?)
}

async fn forward_lines(pipe: impl AsyncRead + Unpin, outlet: &Outlet) {
    let mut pipe = BufReader::new(pipe);
    let mut line = Vec::new();
    while let Ok(1..) = (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
        outlet.send(Message::Output(String::from_utf8_lossy(&line).trim_end().into())).await;
        line.clear();
    }
}
