//! Builds the stand-ins once for each state of their source.

use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

static BUILT: LazyLock<PathBuf> = LazyLock::new(build);

/// A folder with the files of a driver, and of pip's packages for this major version of CUDA.
pub fn libraries(cuda: u32) -> PathBuf {
    BUILT.join(format!("cuda-{cuda}"))
}

fn sources() -> Vec<(String, Vec<u8>)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/emulator");
    let mut sources = Vec::new();
    for folder in ["", "device/"] {
        for entry in fs::read_dir(root.join(folder)).unwrap().map(Result::unwrap) {
            let name = format!("{folder}{}", entry.file_name().display());
            if name.ends_with(".cpp") || name.ends_with(".h") {
                sources.push((name, fs::read(entry.path()).unwrap()));
            }
        }
    }
    sources.sort();
    sources
}

fn build() -> PathBuf {
    let (compiler, sources) = (std::env::var("CXX").unwrap_or_else(|_| "c++".into()), sources());
    // The folder's path is compiled in, so a target folder that has moved needs a new build.
    let (root, mut hasher) = (env!("CARGO_TARGET_TMPDIR"), DefaultHasher::new());
    (&sources, &compiler, root).hash(&mut hasher);
    let folder = Path::new(root).join(format!("emulator-{:016x}", hasher.finish()));
    fs::create_dir_all(folder.join("device")).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    if !folder.join("built").exists() {
        compile(&compiler, &sources, &folder);
        [12, 13].into_iter().for_each(|cuda| link(&folder, cuda));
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
    // The library is never unloaded, since it handles signals.
    let flags = "-std=c++17 -O1 -Wall -fPIC -shared -pthread -fno-strict-aliasing -I. \
        -fno-semantic-interposition -Wl,-z,nodelete";
    let command = format!("{compiler} {flags} stand_ins.cc -o stand_ins.so -ldl");
    let output = Command::new("sh").args(["-c", &command]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
}

fn link(folder: &Path, cuda: u32) {
    let links = folder.join(format!("cuda-{cuda}"));
    let _ = fs::remove_dir_all(&links);
    fs::create_dir(&links).unwrap();
    let toolkit = format!("libnvrtc.so.{cuda} libcublasLt.so.{cuda} libnccl.so.2");
    for name in toolkit.split(' ').chain(["libcuda.so", "libcuda.so.1", "libnvidia-ml.so.1"]) {
        symlink(folder.join("stand_ins.so"), links.join(name)).unwrap();
    }
}
