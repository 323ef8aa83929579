//! Files that lie among a corpus and are no part of it.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use coord_job::TOKENIZER_FILES;
use coord_records::MANIFEST_FILE;

use super::name_of;

const METADATA_FILES: [&str; 15] = [
    "dataset_info.json",
    "dataset_infos.json",
    "dataset_dict.json",
    "state.json",
    "config.json",
    "generation_config.json",
    "croissant.json",
    "dummy_data.zip",
    "requirements.txt",
    "coord.toml",
    "_success",
    "_metadata",
    "_common_metadata",
    "thumbs.db",
    "desktop.ini",
];
const NOTICES: [&str; 8] = [
    "readme",
    "license",
    "licence",
    "checksums",
    "md5sums",
    "sha1sums",
    "sha256sums",
    "sha512sums",
];
/// In lower case, these may well be a text's title.
const CAPITAL_NOTICES: [&str; 6] =
    ["COPYING", "NOTICE", "CITATION", "CHECKSUM", "CHANGELOG", "DATASHEET"];
const METADATA_ENDS: [&str; 6] = [".md5", ".sha1", ".sha256", ".sha512", ".crc", ".safetensors"];
const METADATA_STARTS: [&str; 4] = ["_committed_", "_started_", "events.out.tfevents.", "LICENSE-"];
const UNFINISHED_ENDS: [&str; 4] = [".incomplete", ".part", ".crdownload", ".aria2"];
/// Loading scripts are far shorter.
const SCRIPT_BYTES: u64 = 1 << 20;

/// What lies beside shards, which is not worth a word.
pub fn is_companion(name: &str) -> bool {
    name == MANIFEST_FILE || TOKENIZER_FILES.contains(&name)
}

/// Whether a file of this name tells of data, and holds none.
pub fn is_metadata(name: &str) -> bool {
    let lower = name.to_lowercase();
    let (stem, extension) = name.split_once('.').unwrap_or((name, ""));
    let is_notice = NOTICES.contains(&&*stem.to_lowercase()) || CAPITAL_NOTICES.contains(&stem);
    let is_prose = ["", "txt", "md", "rst", "cff", "bib"].contains(&&*extension.to_lowercase());
    is_companion(name)
        || is_notice && is_prose
        || lower.starts_with("readme") && lower.ends_with(".md")
        || METADATA_FILES.contains(&&*lower)
        || METADATA_ENDS.iter().any(|end| lower.ends_with(end))
        || METADATA_STARTS.iter().any(|start| name.starts_with(start))
}

pub(super) fn tells_of_data(file: &Path) -> bool {
    is_metadata(&name_of(file)) || is_loading_script(file) || is_saved_cache(file)
}

/// Told by its contents, since other Python files may be a corpus of code.
fn is_loading_script(path: &Path) -> bool {
    let mut code = String::new();
    path.extension().is_some_and(|extension| extension == "py")
        && File::open(path).and_then(|it| it.take(SCRIPT_BYTES).read_to_string(&mut code)).is_ok()
        && code.contains("datasets")
        && code.contains("BasedBuilder")
}

pub(super) fn is_hidden(path: &Path) -> bool {
    let name = name_of(path);
    name.starts_with('.') || name == "__MACOSX" || name == "__pycache__"
}

pub(super) fn is_job_folder(path: &Path) -> bool {
    path.join("job.json").is_file() && path.join("status.json").is_file()
}

pub(super) fn check_finished(path: &Path) -> Result<()> {
    let name = name_of(path);
    ensure!(
        !UNFINISHED_ENDS.iter().any(|end| name.ends_with(end)),
        "{} is a download that has not finished. Let it finish or start it again, as with \
         `hf download NAME --repo-type dataset`, and delete this file if it is still there",
        path.display()
    );
    Ok(())
}

/// The `.idx` file that makes one input with Megatron's `.bin`.
pub fn megatron_index(tokens: &Path) -> Option<PathBuf> {
    sibling(tokens, "bin", "idx")
}

pub(super) fn megatron_tokens(index: &Path) -> Option<PathBuf> {
    sibling(index, "idx", "bin")
}

/// The file that is read for `path`: Megatron's tokens in place of their index.
pub(super) fn input_for(path: &Path) -> PathBuf {
    megatron_tokens(path).unwrap_or_else(|| path.into())
}

fn sibling(path: &Path, own: &str, other: &str) -> Option<PathBuf> {
    (path.extension()? == own).then(|| path.with_extension(other)).filter(|it| it.is_file())
}

/// What `map` and `filter` leave beside a saved `Dataset`.
fn is_saved_cache(file: &Path) -> bool {
    let name = name_of(file);
    name.starts_with("cache-")
        && name.ends_with(".arrow")
        && file.with_file_name("dataset_info.json").exists()
}
