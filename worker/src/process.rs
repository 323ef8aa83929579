//! Supervises one child process: its control socket, its output and its end.

use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;
use coord_os::channel::{self, FromChild, ToChild};
use coord_os::process::set_apart;
use coord_proto::wire::{FromRank, ToRank};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::mpsc;

/// A longer line of output is passed on in pieces.
const MAX_LINE_BYTES: u64 = 16 << 10;
/// For the last words of a process that has ended, whose pipes a descendant may hold open.
const LAST_WORDS_DEADLINE: Duration = Duration::from_secs(1);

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

pub enum Event {
    Report(FromRank),
    Output(String),
    /// With its exit status in words. This comes last.
    Exited(String),
}

/// Takes each event with the slot of its process.
pub type Events = mpsc::Sender<(u32, Event)>;

impl Process {
    pub fn spawn(mut command: Command, slot: u32, events: Events) -> Result<Self> {
        command.kill_on_drop(true);
        let (mut child, (reports, mut commands)) = spawn_connected(command)?;
        let pid = child.id().expect("the child was not yet waited for");
        crate::metrics::note(|it| it.ranks_started += 1);
        let stdout = child.stdout.take().expect("it is piped");
        let stderr = child.stderr.take().expect("it is piped");
        let (inbox, mut queued) = mpsc::unbounded_channel();
        tokio::spawn(async move {
            let mut forwarding = std::pin::pin!(async {
                let _ = tokio::join!(
                    forward_reports(reports, slot, &events),
                    forward_lines(stdout, slot, &events),
                    forward_lines(stderr, slot, &events),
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
            let _ = events.send((slot, Event::Exited(how))).await;
        });
        Ok(Self { pid, inbox: Some(inbox) })
    }

    /// What is sent to a process that has ended is dropped.
    pub fn send(&self, message: impl Into<ToRank>) {
        if let Some(inbox) = &self.inbox {
            let _ = inbox.send(message.into());
        }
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

async fn forward_reports(socket: FromChild, slot: u32, events: &Events) -> Result<()> {
    let mut socket = BufReader::new(socket);
    loop {
        let _ = events.send((slot, Event::Report(read_frame(&mut socket).await?))).await;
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

async fn forward_lines(pipe: impl AsyncRead + Unpin, slot: u32, events: &Events) {
    let mut pipe = BufReader::new(pipe);
    let mut line = Vec::new();
    while let Ok(1..) = (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await {
        let text = String::from_utf8_lossy(&line).trim_end().into();
        let _ = events.send((slot, Event::Output(text))).await;
        line.clear();
    }
}
