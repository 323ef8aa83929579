//! Which CUDA the loaded NCCL was built for. It has no call that says so, and on a driver that is
//! too old it fails late, with an error that names neither version.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Result, ensure};

use crate::driver;

/// Its banner, as in `NCCL version 2.32.3+cuda13.4`, lies before the kernels, 4 MB into the file.
const BYTES_SEARCHED: u64 = 16 << 20;

/// Fails if the NCCL in this process needs a newer driver. One that does not say passes.
pub fn check_nccl_suits_driver() -> Result<()> {
    let maps = fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut files = maps.lines().filter_map(|line| Some(&line[line.find('/')?..]));
    let Some(file) = files.find(|file| file.contains("/libnccl.so")) else { return Ok(()) };
    check(Path::new(file), driver::installed()?.major_version)
}

fn check(library: &Path, driver: u32) -> Result<()> {
    let built_for = major_version(library).unwrap_or(driver);
    ensure!(
        built_for <= driver,
        "{} is built for CUDA {built_for}, but this host's driver runs CUDA {driver} at most: run \
         `pip install nvidia-nccl-cu{driver}`, or upgrade the driver",
        library.display()
    );
    Ok(())
}

/// The start of the file, cut at each `+`.
fn pieces(library: &Path) -> Option<impl Iterator<Item = Vec<u8>>> {
    let start = BufReader::with_capacity(1 << 16, File::open(library).ok()?.take(BYTES_SEARCHED));
    Some(start.split(b'+').map_while(Result::ok))
}

/// NCCL's own version, without loading it.
pub fn nccl_version_in_banner(library: &Path) -> Option<String> {
    pieces(library)?.find_map(|piece| {
        let last_string = piece.rsplit(|&byte| byte == 0).next()?;
        Some(str::from_utf8(last_string.strip_prefix(b"NCCL version ")?).ok()?.into())
    })
}

pub(crate) fn major_version(library: &Path) -> Option<u32> {
    pieces(library)?.find_map(|piece| {
        let digits = piece.strip_prefix(b"cuda")?.get(..3)?.strip_suffix(b".")?;
        str::from_utf8(digits).ok()?.parse().ok()
    })
}

#[test]
fn an_nccl_for_a_newer_cuda_than_the_drivers_is_refused() {
    let library = tempfile::NamedTempFile::new().unwrap();
    let path = library.path();
    assert!(check(path, 12).is_ok());
    fs::write(path, b"\x7fELF\0+cuda%d.\0NCCL version 2.32.3+cuda13.4\0").unwrap();
    assert!(check(path, 13).is_ok());
    assert_eq!(nccl_version_in_banner(path).unwrap(), "2.32.3");
    let error = check(path, 12).unwrap_err().to_string();
    assert!(error.contains("CUDA 13") && error.contains("nvidia-nccl-cu12"), "{error}");
}
