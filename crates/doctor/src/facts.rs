//! What was found on one host. It travels from a worker as JSON, and `--json` prints it, so a new
//! field has a default and none is renamed.

use std::path::PathBuf;

use coord_job::{Adapter, Gpu};
use serde::{Deserialize, Serialize};

use crate::Version;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Facts {
    pub system: System,
    pub driver: Driver,
    /// Every card, whatever CUDA_VISIBLE_DEVICES says.
    pub gpus: Vec<Card>,
    /// Those that ranks may use, in CUDA's order. `None` if that could not be found out.
    pub visible_gpus: Option<Vec<Gpu>>,
    /// What wgpu finds, of any maker.
    pub adapters: Vec<Adapter>,
    pub toolkits: Vec<Installed>,
    /// Where `/usr/local/cuda` points, if it is a link.
    pub cuda_link: Option<Link>,
    /// The first on the path.
    pub nvcc: Option<Installed>,
    pub libraries: Option<Libraries>,
    pub frameworks: Vec<Framework>,
    pub disk: Option<Space>,
    pub shared_memory: Option<Space>,
    pub failed_probes: Vec<FailedProbe>,
    pub service: Option<Service>,
}

/// A worker under systemd's system unit, which sees no home folder and no user's variables.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Service {
    /// Its VIRTUAL_ENV.
    pub venv: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct System {
    pub machine: String,
    pub name: String,
    /// The distribution's id, and those of the ones that it is like.
    pub families: Vec<String>,
    pub kernel: String,
    pub is_wsl: bool,
    /// NVIDIA's cards on the bus, which shows them even without a driver.
    pub cards_on_bus: usize,
    pub cuda_visible_devices: Option<String>,
}

/// The one family of Windows itself, as opposed to WSL2.
pub(crate) const WINDOWS: &str = "windows";

impl System {
    pub(crate) fn is_windows(&self) -> bool {
        self.families == [WINDOWS]
    }

    pub(crate) fn is_like(&self, family: &str) -> bool {
        self.families.iter().any(|it| it == family)
    }

    pub(crate) fn has_windows_driver(&self) -> bool {
        self.is_wsl || self.is_windows()
    }

    /// The variable that lists the folders of libraries.
    pub(crate) fn search_path(&self) -> &'static str {
        if self.is_windows() { "PATH" } else { "LD_LIBRARY_PATH" }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Driver {
    pub version: Option<Version>,
    /// The newest that it supports.
    pub cuda: Option<Version>,
    /// What `libcuda.so.1` leads to.
    pub file: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Card {
    pub uuid: String,
    pub name: String,
    pub memory_bytes: Option<u64>,
    pub used_bytes: Option<u64>,
    pub compute_capability: Option<Version>,
    /// `None` where the driver does not tell.
    pub processes: Option<Vec<Process>>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub user: Option<String>,
    pub used_bytes: Option<u64>,
}

/// A toolkit's folder, or an `nvcc`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Installed {
    pub path: PathBuf,
    pub version: Option<Version>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Link {
    pub target: PathBuf,
    pub is_broken: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Libraries {
    /// Whether NVRTC and cuBLASLt are a pair that a rank would take.
    pub are_usable: bool,
    pub nvrtc: Option<Library>,
    pub cublas: Option<Library>,
    pub nccl: Option<Library>,
    pub cudnn: Option<Library>,
    /// The file names of every CUDA runtime and cuDNN, among which TensorFlow looks for its own.
    pub runtimes: Vec<String>,
    /// The InfiniBand and RoCE adapters that have an active port, unless NCCL is told to use none.
    pub rdma_adapters: Vec<String>,
    /// Without it NCCL cannot use them.
    pub libibverbs: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Library {
    pub path: PathBuf,
    pub version: Option<Version>,
    /// The major version of CUDA that it was built for.
    pub cuda: Option<u32>,
    /// What NVRTC compiles for: 80 for 8.0.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub architectures: Vec<i32>,
    /// Why it does not load.
    pub error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FrameworkKind {
    PyTorch,
    TensorFlow,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Framework {
    pub name: FrameworkKind,
    pub version: String,
    pub path: PathBuf,
    /// What it was built for. `None` for a build without CUDA.
    pub cuda: Option<Version>,
    pub cudnn: Option<Version>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Space {
    pub path: PathBuf,
    pub free_bytes: u64,
    pub total_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FailedProbe {
    pub probe: Probe,
    #[serde(flatten)]
    pub failure: Failure,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    NvidiaSmi,
    Nvcc,
    Driver,
    Gpus,
    Adapters,
    Libraries,
    Files,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub message: String,
    pub timed_out: bool,
}

impl From<&Gpu> for Card {
    fn from(gpu: &Gpu) -> Self {
        Self {
            uuid: gpu.uuid.clone(),
            name: gpu.name.clone(),
            memory_bytes: Some(gpu.memory_bytes),
            compute_capability: Some(Version::of_architecture(gpu.architecture)),
            ..Self::default()
        }
    }
}

impl Failure {
    pub fn new(message: impl ToString) -> Self {
        Self { message: message.to_string(), timed_out: false }
    }
}

impl Facts {
    /// Also adds what only NVML knows of the cards, as where `nvidia-smi` is missing, stuck or old.
    pub fn set_visible_gpus(&mut self, visible: Vec<Gpu>) {
        for gpu in self.visible_gpus.insert(visible).iter().map(Card::from) {
            match self.gpus.iter_mut().find(|card| card.uuid == gpu.uuid) {
                Some(card) => card.compute_capability = gpu.compute_capability,
                None => self.gpus.push(gpu),
            }
        }
    }

    pub(crate) fn sees_gpus(&self) -> bool {
        self.visible_gpus.as_ref().is_some_and(|gpus| !gpus.is_empty())
    }

    pub(crate) fn failure(&self, probe: Probe) -> Option<&Failure> {
        self.failed_probes.iter().find(|it| it.probe == probe).map(|it| &it.failure)
    }
}
