//! Passes a coordinator's orders to the process that times the ring, and its events back.

use std::process::Stdio;

use anyhow::{Context, Result, bail};
use coord_os::process::own_program;
use coord_proto::wire::{RingEvent, RingOrder};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tonic::Streaming;

use crate::process::read_frame;

/// The hidden subcommand by which a worker runs its own executable to time the ring. That reads an
/// order from its standard input and answers on its standard output, in frames, until either closes.
pub const RING_SUBCOMMAND: &str = "__ring";

pub async fn take_part(
    mut orders: Streaming<RingOrder>,
    reply: &mpsc::Sender<tonic::Result<RingEvent>>,
) -> Result<()> {
    let mut command = own_program();
    command.arg(RING_SUBCOMMAND).stdin(Stdio::piped());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn().context("cannot start a process")?;
    let (mut input, mut output) =
        child.stdin.take().zip(child.stdout.take()).expect("they are piped");
    while let Some(order) = orders.message().await? {
        let answering = async {
            input.write_all(&coord_proto::frame(&order)).await?;
            read_frame(&mut output).await
        };
        let Ok(event) = answering.await else {
            let ended = child.wait_with_output().await?;
            let complaint = String::from_utf8_lossy(&ended.stderr);
            bail!("{}", complaint.lines().last().map_or(ended.status.to_string(), String::from));
        };
        let _ = reply.send(Ok(event)).await;
    }
    Ok(())
}
