//! Unpacks the chart library. The archive is the package as npm publishes it, so the build needs
//! neither Node nor a network.

use std::fs::File;
use std::io;

const PACKAGE: &str = "vendor/uplot-1.6.32.tgz";

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-changed={PACKAGE}");
    let out = std::env::var_os("OUT_DIR").expect("cargo sets it");
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(File::open(PACKAGE)?));
    // npm gives every file one date in 1985, under which a new version would look unchanged.
    archive.set_preserve_mtime(false);
    archive.unpack(out)
}
