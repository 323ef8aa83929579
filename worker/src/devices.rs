//! What a worker offers.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use coord_job::Gpu;
use coord_os::process::own_program;

use crate::PROBE_SUBCOMMAND;

/// Eight cards without the persistence daemon take some seconds; a driver that takes this long is stuck.
const PROBE_DEADLINE: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offer {
    Gpus,
    /// For a job's own worker under `--device cuda`: a host without GPUs says why it has none.
    RequiredGpus,
    CpuSlots(u32),
    /// The GPUs, or these CPU slots on a host that has none.
    GpusElseCpuSlots(u32),
}

/// All that a worker knows of NVIDIA's driver, which it never calls itself.
#[derive(Clone, Default)]
pub(crate) struct Devices {
    pub gpus: Vec<Gpu>,
    /// Those for a rank, or why there are none. A user's program brings its own.
    libraries: Option<Libraries>,
}

/// As `OsString`, which JSON carries even if it is not UTF-8.
type Libraries = Result<Vec<OsString>, String>;

impl Devices {
    pub fn libraries(&self) -> Result<Vec<PathBuf>> {
        let found = self.libraries.clone().context("this worker offers no GPU")?;
        Ok(found.map_err(|why| anyhow!(why))?.into_iter().map(PathBuf::from).collect())
    }
}

impl Offer {
    pub(crate) async fn devices(self) -> Result<Devices> {
        match self {
            Self::CpuSlots(_) => Ok(Devices::default()),
            Self::Gpus | Self::GpusElseCpuSlots(_) => probe(&[], &[]).await,
            Self::RequiredGpus => probe(&["required"], &[]).await,
        }
    }

    pub(crate) fn cpu_slots(self, lacks_gpus: bool) -> u32 {
        match self {
            Self::CpuSlots(slots) => slots,
            Self::GpusElseCpuSlots(slots) if lacks_gpus => slots,
            _ => 0,
        }
    }
}

/// Asks in a child process, so that a stuck driver cannot hang the worker, and an idle worker holds
/// neither NVIDIA's libraries nor a card.
pub(crate) async fn probe(arguments: &[&str], variables: &[(&str, &str)]) -> Result<Devices> {
    let mut program = own_program();
    program.arg(PROBE_SUBCOMMAND).args(arguments).envs(variables.iter().copied());
    let probing = program.stdin(Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(PROBE_DEADLINE, probing)
        .await
        .map_err(|_| anyhow!("the NVIDIA driver did not answer within {PROBE_DEADLINE:?}. See whether nvidia-smi hangs too"))?
        .context("cannot start a process to list the GPUs")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success() || complaint.trim().is_empty(), "{}", complaint.trim());
    // NVIDIA's libraries may print lines of their own first.
    let answer = String::from_utf8_lossy(&output.stdout);
    let (gpus, libraries) = serde_json::from_str(answer.lines().last().unwrap_or_default())
        .map_err(|_| {
            anyhow!("listing the GPUs ended with {}. See whether nvidia-smi works", output.status)
        })?;
    Ok(Devices { gpus, libraries })
}

/// The child's side of the probe.
pub fn print_visible_gpus(are_required: bool) -> Result<()> {
    let gpus = coord_nvidia::visible_gpus()?;
    ensure!(
        !gpus.is_empty() || !are_required,
        "--device cuda finds no GPU, because {}. To train on the processors, give --device cpu",
        why_there_is_no_gpu()
    );
    let libraries = (!gpus.is_empty()).then(|| -> Libraries {
        let files = coord_nvidia::rank_libraries().map_err(|error| format!("{error:#}"))?;
        Ok(files.into_iter().map(OsString::from).collect())
    });
    println!("{}", serde_json::to_string(&(gpus, libraries))?);
    Ok(())
}

/// The cause, and its fix.
fn why_there_is_no_gpu() -> String {
    let cards = coord_nvidia::survey::all_gpus().map(|cards| cards.len());
    let chosen = std::env::var_os("CUDA_VISIBLE_DEVICES");
    match (cards, chosen) {
        (Err(_), _) => "no NVIDIA driver is loaded on this machine. If it has an NVIDIA card, \
            `coord doctor` there says how to install the driver; a container also needs --gpus all"
            .into(),
        (Ok(cards @ 1..), Some(chosen)) => format!(
            "CUDA_VISIBLE_DEVICES={chosen:?} selects none of the {cards} on this machine. Unset it, \
             or name cards that `nvidia-smi -L` lists"
        ),
        _ if std::env::var_os("SLURM_JOB_ID").is_some() => {
            "the Slurm allocation has none on this node. Ask for some with --gpus-per-node".into()
        }
        _ => "NVIDIA's driver sees no card that it can use. `coord doctor` there says more".into(),
    }
}
