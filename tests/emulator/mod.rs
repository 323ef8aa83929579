//! Stand-ins for NVIDIA's driver, NVRTC, cuBLASLt, NCCL and NVML, which run the real host code
//! and the real kernels without a GPU. They model only the calls that we make. They read:
//!
//! | variable | meaning |
//! |---|---|
//! | `COORD_EMULATOR_GPUS` | the host's cards in the order of the bus: `<uuid>:<sm>,…` |
//! | `COORD_EMULATOR_DIR` | a folder that all hosts share, for NCCL and the `events` file |
//! | `COORD_EMULATOR_EDIT` | `old\|new`: a mistake to plant in the kernels' source |
//! | `COORD_EMULATOR_DRIVER_MISMATCH` | if set, the kernel module and the libraries differ |

use std::ffi::OsString;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use tempfile::TempDir;

/// As a driver and pip's packages for CUDA 13 name their files.
const LIBRARY_NAMES: [&str; 6] = [
    "libcuda.so",
    "libcuda.so.1",
    "libnvidia-ml.so.1",
    "libnvrtc.so.13",
    "libcublasLt.so.13",
    "libnccl.so.2",
];

static LIBRARIES: LazyLock<PathBuf> = LazyLock::new(build);

/// Builds the stand-ins once for each state of their source, and returns their folder.
fn build() -> PathBuf {
    let compiler = std::env::var("CXX").unwrap_or_else(|_| "c++".into());
    let source_folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/emulator");
    let paths = fs::read_dir(source_folder).unwrap().map(|entry| entry.unwrap().path());
    let mut sources: Vec<_> = paths
        .map(|path| (path.file_name().unwrap().to_str().unwrap().into(), fs::read(&path).unwrap()))
        .collect::<Vec<(String, _)>>();
    sources.sort();
    // The folder's path is compiled in, so a target folder that has moved needs a new build.
    let (root, mut hasher) = (env!("CARGO_TARGET_TMPDIR"), DefaultHasher::new());
    (&sources, &compiler, root).hash(&mut hasher);
    let folder = Path::new(root).join(format!("emulator-{:016x}", hasher.finish()));
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    if !folder.join("built").exists() {
        compile(&compiler, &sources, &folder);
        File::create(folder.join("built")).unwrap();
    }
    folder
}

fn compile(compiler: &str, sources: &[(String, Vec<u8>)], folder: &Path) {
    // As one unit, the standard library's headers are read only once.
    let mut unit = format!("#define COMPILER {compiler:?}\n#define BUILD_FOLDER {folder:?}\n");
    for (name, text) in sources {
        fs::write(folder.join(name), text).unwrap();
        if name.ends_with(".cpp") {
            unit += &format!("#include \"{name}\"\n");
        }
    }
    fs::write(folder.join("stand_ins.cc"), unit).unwrap();
    let flags = "-std=c++17 -O1 -Wall -fPIC -shared -pthread -fno-strict-aliasing -I.";
    let command = format!("{compiler} {flags} stand_ins.cc -o stand_ins.so -ldl");
    let output = Command::new("sh").args(["-c", &command]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
    for name in LIBRARY_NAMES {
        let _ = fs::remove_file(folder.join(name));
        symlink("stand_ins.so", folder.join(name)).unwrap();
    }
}

/// The UUID of the card with this number.
pub fn uuid(card: u8) -> String {
    format!("GPU-{card:02x}c0ffee-0123-4567-89ab-cdef012345{card:02x}")
}

/// Emulated hosts whose ranks can reach each other.
pub struct Emulator {
    shared: TempDir,
}

impl Emulator {
    pub fn new() -> Self {
        Self { shared: tempfile::tempdir().unwrap() }
    }

    /// The variables of a host with these cards: each one's number and compute capability.
    pub fn host(&self, cards: &[(u8, u32)]) -> Vec<(&'static str, OsString)> {
        let cards: Vec<_> =
            cards.iter().map(|&(card, sm)| format!("{}:{sm}", uuid(card))).collect();
        vec![
            ("LD_LIBRARY_PATH", LIBRARIES.as_os_str().into()),
            ("COORD_EMULATOR_GPUS", cards.join(",").into()),
            ("COORD_EMULATOR_DIR", self.shared.path().into()),
        ]
    }

    /// What the stand-ins of all hosts have recorded that starts with `prefix`, sorted.
    pub fn events(&self, prefix: &str) -> Vec<String> {
        let text = fs::read_to_string(self.shared.path().join("events")).unwrap_or_default();
        let mut lines: Vec<_> =
            text.lines().filter_map(|line| line.strip_prefix(prefix)).map(String::from).collect();
        lines.sort();
        lines
    }
}
