//! Stand-ins for NVIDIA's driver, NVRTC, cuBLASLt, NCCL and NVML, which run the real host code
//! and the real kernels without a GPU. They model only the calls that we make. They read these
//! variables, each of which starts with `COORD_EMULATOR_`:
//!
//! | variable | meaning |
//! |---|---|
//! | `GPUS` | the host's cards in the order of the bus: `<uuid>:<sm>[:mig],…` |
//! | `DIR` | a folder that all hosts share, for NCCL, faults and the `events` file |
//! | `NAME`, `MULTIPROCESSORS` | each card's, `Emulated sm_<sm>` and 3 if not set |
//! | `MEMORY_MIB` | each card's memory, 1024 if not set |
//! | `RECORD_MEMORY` | if 1, each allocation records the memory in use |
//! | `DRIVER` | the driver's version of CUDA, 13000 if not set |
//! | `DRIVER_MISMATCH` | if set, the kernel module and the libraries differ |
//! | `NVRTC` | NVRTC's major version |
//! | `NCCL` | NCCL's version, 23000 if not set |
//! | `DEEPEST_SUM` | cuBLASLt leaves out the terms of a sum beyond so many: a fault that nobody knows of |
//! | `SLOW_SPLITS` | the algorithm that splits its sums so many times takes a minute by the card's clock; 3 if not set |
//! | `WRONG_SPLITS` | the algorithm that splits so many times leaves out a term |
//! | `WRONG_GELU`, `WRONG_DGELU` | if 1, that epilogue leaves the product as it is |
//! | `NO_EPILOGUES` | if 1, cuBLASLt has no algorithm with an epilogue |
//! | `WRONG_BATCHES` | cuBLASLt leaves out so many matrices at the end of a batch |
//! | `NO_BATCHES` | if 1, cuBLASLt has no algorithm for a batch |
//! | `ABORT_GARBLES` | if 1, a rank that was cut off feeds its peers wrong sums when it aborts |
//! | `SEED` | decides the order of lanes, warps, blocks and streams |
//! | `REPLACE`, `WITH` | a mistake to plant in the kernels' source |
//! | `DROP` | `cuStreamWaitEvent`: that call does nothing, as if it were missing |

use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

/// A folder with the files of a driver, and of pip's packages for this major version of CUDA.
pub fn libraries(cuda: u32) -> PathBuf {
    static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
        let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator/build");
        let output =
            Command::new("sh").args([script, env!("CARGO_TARGET_TMPDIR")]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim_end().into()
    });
    BUILT.join(format!("cuda-{cuda}"))
}

/// A card's number, which is unique among all hosts, and its compute capability.
pub type Card = (u8, u32);

/// The UUID of the card with this number.
pub fn uuid(card: u8) -> String {
    format!("GPU-{card:02x}c0ffee-0123-4567-89ab-cdef012345{card:02x}")
}

/// What can go wrong with a card while a job runs.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// The next wait fails, and so does every later call of that process. While the fault lasts,
    /// no process can open the card.
    Lost,
    /// The process's streams stand still for good.
    Hung,
    /// An allocation fails.
    Full,
    /// The rank never enters its next collective, until it aborts that communicator.
    Absent,
    /// The rank's next collective reports an asynchronous error, and hangs until the abort.
    CutOff,
    /// The rank never arrives when a communicator is made.
    Unreachable,
}

/// Emulated hosts whose ranks can reach each other.
pub struct Emulator {
    folder: PathBuf,
    _owned: Option<TempDir>,
}

impl Emulator {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { folder: folder.path().into(), _owned: Some(folder) }
    }

    /// The one that this process runs on, if any.
    pub fn inherited() -> Option<Self> {
        std::env::var_os("COORD_EMULATOR_DIR").map(|it| Self { folder: it.into(), _owned: None })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The variables of a host with these cards, and with the newest CUDA that supports them.
    pub fn host(&self, cards: &[Card]) -> Vec<(&'static str, OsString)> {
        let cuda = if cards.iter().any(|&(_, sm)| sm < 75) { 12 } else { 13 };
        let cards: Vec<_> =
            cards.iter().map(|&(card, sm)| format!("{}:{sm}", uuid(card))).collect();
        vec![
            ("LD_LIBRARY_PATH", libraries(cuda).into()),
            ("COORD_EMULATOR_NVRTC", cuda.to_string().into()),
            ("COORD_EMULATOR_GPUS", cards.join(",").into()),
            ("COORD_EMULATOR_DIR", self.folder.clone().into()),
        ]
    }

    /// Makes `command` run on a host with these cards, and see all of them.
    pub fn on_host(&self, mut command: Command, cards: &[Card]) -> Command {
        command.envs(self.host(cards));
        command.env_remove("CUDA_VISIBLE_DEVICES").env_remove("CUDA_DEVICE_ORDER");
        command.env_remove(coord_nvidia::KERNEL_CACHE_VARIABLE);
        command
    }

    fn switch(&self, card: u8, fault: Fault, suffix: &str) -> PathBuf {
        self.folder.join(format!("{}.{fault:?}{suffix}", uuid(card)))
    }

    /// The fault strikes the first process that can meet it.
    pub fn fail_once(&self, card: u8, fault: Fault) {
        fs::write(self.switch(card, fault, ".once"), "").unwrap();
    }

    /// Whether the fault of [`Self::fail_once`] has struck.
    pub fn has_struck(&self, card: u8, fault: Fault) -> bool {
        !self.switch(card, fault, ".once").exists()
    }

    /// The fault strikes every process, until [`Self::repair`].
    pub fn fail(&self, card: u8, fault: Fault) {
        fs::write(self.switch(card, fault, ""), "").unwrap();
    }

    pub fn repair(&self, card: u8, fault: Fault) {
        fs::remove_file(self.switch(card, fault, "")).unwrap();
    }

    /// The calls in which the host has so far waited or polled for unfinished work on a card.
    /// Polling for the same work again is the same wait, and a copy of pageable memory is one.
    pub fn host_waits(&self, card: u8) -> Vec<String> {
        self.in_order(&format!("wait on {} in ", uuid(card)))
    }

    /// In bytes, after the card's latest allocation. It needs `RECORD_MEMORY`.
    pub fn memory_in_use(&self, card: u8) -> u64 {
        self.in_order(&format!("in use on {}: ", uuid(card))).last().unwrap().parse().unwrap()
    }

    /// What the stand-ins of all hosts have recorded that starts with `prefix`, sorted.
    pub fn events(&self, prefix: &str) -> Vec<String> {
        let mut lines = self.in_order(prefix);
        lines.sort();
        lines
    }

    fn in_order(&self, prefix: &str) -> Vec<String> {
        let text = fs::read_to_string(self.folder.join("events")).unwrap_or_default();
        text.lines().filter_map(|line| line.strip_prefix(prefix)).map(String::from).collect()
    }
}
