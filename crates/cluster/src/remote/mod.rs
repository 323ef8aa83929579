//! Programs that are spoken to through their standard streams, here or on another host.

mod script;
mod ssh;

use std::collections::VecDeque;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::task::JoinHandle;

use crate::hosts::Host;
pub use script::{Item, Script};
pub use ssh::{Ssh, USERS_SHELL};

/// A longer line is read in pieces.
const MAX_LINE_BYTES: u64 = 16 << 10;
const LAST_LINES_KEPT: usize = 12;
/// For the last words of a program whose pipes a descendant may hold open.
const LAST_WORDS_DEADLINE: Duration = Duration::from_secs(5);

/// A running program, which is killed when this is dropped.
pub struct Session {
    child: Child,
    input: Option<ChildStdin>,
    output: BufReader<ChildStdout>,
    last_words: JoinHandle<String>,
}

impl Session {
    pub fn start(mut command: Command) -> Result<Self> {
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        // Ctrl-C is for the coordinator, which needs its workers for the last checkpoint.
        let spawned = coord_os::process::set_apart(&mut command).kill_on_drop(true).spawn();
        let program = command.as_std().get_program().display();
        let mut child = spawned.with_context(|| format!("cannot run {program}"))?;
        Ok(Self {
            input: child.stdin.take(),
            output: BufReader::new(child.stdout.take().expect("it is piped")),
            last_words: tokio::spawn(last_lines(child.stderr.take().expect("it is piped"))),
            child,
        })
    }

    /// A program that has gone is noticed where its output is read.
    pub async fn send(&mut self, bytes: &[u8]) {
        if let Some(input) = &mut self.input {
            let _ = input.write_all(bytes).await;
        }
    }

    pub fn close_input(&mut self) {
        self.input = None;
    }

    /// The rest of the next line that begins with `prefix`. A login may print others first.
    pub async fn expect(&mut self, prefix: &str) -> Result<String> {
        while let Some(line) = next_line(&mut self.output).await {
            if let Some(rest) = line.strip_prefix(prefix) {
                return Ok(rest.into());
            }
        }
        self.close_input();
        let ending = async { (self.child.wait().await, (&mut self.last_words).await) };
        Err(match tokio::time::timeout(LAST_WORDS_DEADLINE, ending).await {
            Ok((_, Ok(words))) if !words.is_empty() => anyhow!(words),
            Ok((Ok(status), _)) => anyhow!("it ended with {status}, and said nothing"),
            _ => anyhow!("it closed its output, and said nothing"),
        })
    }

    pub fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    /// Discards what it prints until it ends.
    pub async fn wait(&mut self) {
        let discarding = async {
            while next_line(&mut self.output).await.is_some() {}
            std::future::pending().await
        };
        tokio::select! {
            _ = self.child.wait() => {}
            () = discarding => {}
        }
    }
}

async fn next_line(pipe: &mut (impl AsyncBufRead + Unpin)) -> Option<String> {
    let mut line = Vec::new();
    let count = pipe.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).await.ok()?;
    (count > 0).then(|| String::from_utf8_lossy(&line).trim_end().into())
}

async fn last_lines(pipe: ChildStderr) -> String {
    let mut pipe = BufReader::new(pipe);
    let mut lines = VecDeque::new();
    while let Some(line) = next_line(&mut pipe).await {
        lines.extend((!line.is_empty()).then_some(line));
        lines.drain(..lines.len().saturating_sub(LAST_LINES_KEPT));
    }
    Vec::from(lines).join("\n  ")
}

/// Where a worker on `host` must listen to be reached from here under that name.
pub async fn listen_address(host: &Host) -> Result<SocketAddr> {
    let found = tokio::net::lookup_host((&*host.name, host.port)).await.map_err(|error| {
        anyhow!(
            "this machine does not know that name ({error}). Workers are dialled directly, so an \
             alias of ssh's is not enough: use a name or an address that reaches the host from here"
        )
    })?;
    let found: Vec<_> = found.map(|address| address.ip()).collect();
    let ip = match host.name.parse::<IpAddr>() {
        Ok(ip) if ip.is_loopback() => ip,
        _ if found.iter().all(IpAddr::is_ipv6) => Ipv6Addr::UNSPECIFIED.into(),
        _ => Ipv4Addr::UNSPECIFIED.into(),
    };
    Ok(SocketAddr::new(ip, host.port))
}
