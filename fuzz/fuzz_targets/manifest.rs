//! `manifest.json`, and reading a shard by what it says.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use coord_records::{Dataset, MANIFEST_FILE};
use tempfile::TempDir;

static FOLDER: LazyLock<TempDir> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let fixture =
        concat!(env!("CARGO_MANIFEST_DIR"), "/../crates/records/tests/fixtures/version-2");
    for file in fs::read_dir(fixture).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
});

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    fs::write(FOLDER.path().join(MANIFEST_FILE), bytes).unwrap();
    if let Ok(dataset) = Dataset::open(&[FOLDER.path().join("shard-00000.tfrecord")]) {
        dataset.spec();
        let _ = dataset.read_block(coord_job::BlockId { shard: 0, block: 0 });
    }
});
