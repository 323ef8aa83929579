//! What a worker offers.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use coord_job::{Adapter, DeviceKind, Gpu, ListAdapters};
use coord_os::process::own_program;
use serde::{Deserialize, Serialize};

use crate::PROBE_SUBCOMMAND;

/// Eight cards without the persistence daemon take some seconds; a driver that takes this long is stuck.
const PROBE_DEADLINE: Duration = Duration::from_secs(40);
/// Turns off Mesa's layer that puts the desktop's GPU first. The probe and a rank must see one order,
/// and the layer complains wherever there is no desktop.
pub(crate) const FIXED_ADAPTER_ORDER: (&str, &str) = ("NODEVICE_SELECT", "1");
const ADVICE: &str = "See whether nvidia-smi works, or vulkaninfo for another maker's GPU. To train on the processors, give --device cpu";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Offer {
    /// NVIDIA's GPUs, or else other makers' if it `takes_adapters`, or else these CPU slots.
    Any {
        takes_adapters: bool,
        cpu_slots: u32,
    },
    /// Under this and the next, a host without GPUs says why it has none.
    Cuda,
    /// A software adapter is offered to so many ranks.
    Wgpu {
        software_slots: u32,
    },
    CpuSlots(u32),
}

/// All that a worker knows of the GPUs' drivers, which it never calls itself.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Devices {
    pub gpus: Vec<Gpu>,
    /// NVIDIA's for a rank, or why there are none. A user's program brings its own.
    libraries: Option<Libraries>,
}

/// As `OsString`, which JSON carries even if it is not UTF-8.
type Libraries = Result<Vec<OsString>, String>;

impl Devices {
    pub fn libraries(&self) -> Result<Vec<PathBuf>> {
        let found = self.libraries.clone().context("this worker offers no GPU")?;
        Ok(found.map_err(|why| anyhow!(why))?.into_iter().map(PathBuf::from).collect())
    }

    pub fn use_nccl(&self) -> bool {
        let has_it = match &self.libraries {
            Some(Ok(files)) => files.iter().any(|it| Path::new(it).ends_with(coord_nvidia::NCCL)),
            // Its ranks will be refused for the true cause.
            Some(Err(_)) => !cfg!(windows),
            None => false,
        };
        has_it && coord_nvidia::is_nccl_allowed()
    }

    pub fn are_adapters(&self) -> bool {
        self.gpus.iter().any(|gpu| gpu.device() == DeviceKind::Wgpu)
    }
}

impl Offer {
    pub(crate) async fn devices(self) -> Result<Devices> {
        match self {
            Self::CpuSlots(_) => Ok(Devices::default()),
            _ => probe(self, &[]).await,
        }
    }

    pub(crate) fn cpu_slots(self, lacks_gpus: bool) -> u32 {
        match self {
            Self::CpuSlots(slots) => slots,
            Self::Any { cpu_slots, .. } if lacks_gpus => cpu_slots,
            _ => 0,
        }
    }

    /// The adapters that it offers. `list` is called only if any could be.
    pub(crate) fn adapters(
        self,
        lacks_cuda: bool,
        list: impl FnOnce() -> Vec<Adapter>,
    ) -> Vec<Gpu> {
        // Whoever sets this has chosen the GPUs, and often means that there be none.
        let is_open = lacks_cuda && std::env::var_os("CUDA_VISIBLE_DEVICES").is_none();
        match self {
            Self::Wgpu { software_slots } => Adapter::asked_for(&list(), software_slots),
            Self::Any { takes_adapters: true, .. } if is_open => Adapter::taken_unasked(&list()),
            _ => Vec::new(),
        }
    }
}

/// Asks in a child process, so that a stuck driver cannot hang the worker, and an idle worker holds
/// neither a driver's libraries nor a card.
pub(crate) async fn probe(offer: Offer, variables: &[(&str, &str)]) -> Result<Devices> {
    let mut program = own_program();
    program
        .arg(PROBE_SUBCOMMAND)
        .arg(serde_json::to_string(&offer)?)
        .envs(variables.iter().copied());
    program.envs([FIXED_ADAPTER_ORDER]);
    program.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    let probing = async { coord_os::probe::output_of(&mut program.spawn()?).await };
    let output = tokio::time::timeout(PROBE_DEADLINE, probing)
        .await
        .map_err(|_| {
            anyhow!("the GPUs' driver did not answer within {PROBE_DEADLINE:?}. {ADVICE}")
        })?
        .context("cannot start a process to list the GPUs")?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success() || complaint.trim().is_empty(), "{}", complaint.trim());
    // A driver may print lines of its own first.
    let answer = String::from_utf8_lossy(&output.stdout);
    serde_json::from_str(answer.lines().last().unwrap_or_default())
        .map_err(|_| anyhow!("listing the GPUs ended with {}. {ADVICE}", output.status))
}

/// The child's side of the probe.
pub fn print_devices(offer: &str, list: ListAdapters) -> Result<()> {
    let offer: Offer = serde_json::from_str(offer)?;
    let mut devices = Devices::default();
    if !matches!(offer, Offer::Wgpu { .. }) {
        devices.gpus = coord_nvidia::visible_gpus()?;
    }
    if devices.gpus.is_empty() {
        devices.gpus = offer.adapters(true, || list().unwrap_or_default());
    } else {
        let files = coord_nvidia::rank_libraries().map_err(|error| format!("{error:#}"));
        devices.libraries =
            Some(files.map(|files| files.into_iter().map(OsString::from).collect()));
    }
    let lack = match offer {
        _ if !devices.gpus.is_empty() => None,
        Offer::Cuda => Some(("cuda", why_there_is_no_gpu())),
        Offer::Wgpu { .. } => Some(("wgpu", Adapter::why_none_is_usable(list().as_deref()))),
        _ => None,
    };
    if let Some((device, cause)) = lack {
        bail!(
            "--device {device} finds no GPU, because {cause}. To train on the processors, give --device cpu"
        );
    }
    println!("{}", serde_json::to_string(&devices)?);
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
