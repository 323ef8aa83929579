//! What a worker offers.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use coord_job::Gpu;

use crate::PROBE_SUBCOMMAND;
use crate::process::own_program;

/// Eight cards without the persistence daemon take some seconds; a driver that takes this long is stuck.
const PROBE_DEADLINE: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offer {
    Gpus,
    CpuSlots(u32),
    /// The GPUs, or these CPU slots on a host that has none.
    GpusElseCpuSlots(u32),
}

impl Offer {
    /// The GPUs and the number of CPU slots on offer now.
    pub(crate) async fn resolve(self) -> Result<(Vec<Gpu>, u32)> {
        Ok(match self {
            Self::CpuSlots(slots) => (vec![], slots),
            Self::Gpus => (probe().await?, 0),
            Self::GpusElseCpuSlots(slots) => match probe().await? {
                gpus if gpus.is_empty() => (gpus, slots),
                gpus => (gpus, 0),
            },
        })
    }
}

/// Asks in a child process, so that a stuck driver cannot hang the worker, and an idle worker holds
/// neither NVIDIA's libraries nor a card.
async fn probe() -> Result<Vec<Gpu>> {
    let probing =
        own_program().arg(PROBE_SUBCOMMAND).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(PROBE_DEADLINE, probing)
        .await
        .map_err(|_| anyhow!("the NVIDIA driver did not answer within {PROBE_DEADLINE:?}. See whether nvidia-smi hangs too"))?
        .context("cannot start a process to list the GPUs")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success() || complaint.trim().is_empty(), "{}", complaint.trim());
    // NVIDIA's libraries may print lines of their own first.
    let answer = String::from_utf8_lossy(&output.stdout);
    serde_json::from_str(answer.lines().last().unwrap_or_default()).map_err(|_| {
        anyhow!("listing the GPUs ended with {}. See whether nvidia-smi works", output.status)
    })
}

/// The child's side of the probe.
pub fn print_visible_gpus() -> Result<()> {
    println!("{}", serde_json::to_string(&coord_cuda::visible_gpus()?)?);
    Ok(())
}
