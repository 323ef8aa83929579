//! Turns what the user typed into a list of files.

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_job::{OrRefuse, refuse};
use coord_records::{MANIFEST_FILE, Manifest, VOCAB_FILE, is_tfrecord};
use glob::MatchOptions;

/// Expands files, globs, lists with commas and folders, sorting each pattern's matches. A folder
/// gives its shards, or its text files if it has none. Every error is a `Refusal`.
pub fn expand_inputs(patterns: &[String]) -> Result<Vec<PathBuf>> {
    expand_all(patterns).or_refuse()
}

/// Whether a file is a TFRecord file by its contents, or by its name if it is empty or damaged.
pub fn is_shard(path: &Path) -> Result<bool> {
    let extension = path.extension().unwrap_or_default();
    let is_named_so = ["tfrecord", "tfrecords", "tf_record"].iter().any(|&name| extension == name);
    Ok(is_tfrecord(path)? || is_named_so)
}

/// Refuses files that would be misread as plain text.
pub(crate) fn require_text(paths: &[PathBuf]) -> Result<()> {
    for path in paths {
        if is_shard(path).or_refuse()? {
            refuse!("{} is a TFRecord file, and text is expected here", path.display());
        }
        if path.extension().is_some_and(|end| ["json", "jsonl", "ndjson"].iter().any(|&e| end == e))
        {
            refuse!(
                "{} is JSON, and plain text is expected here; extract it, as with `jq -r`",
                path.display()
            );
        }
    }
    Ok(())
}

/// The files and folders that `patterns` name, in order.
pub(crate) fn matches(patterns: &[String]) -> Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for list in patterns {
        if Path::new(list).exists() {
            paths.push(list.into());
            continue;
        }
        for pattern in list.split(',').map(str::trim).filter(|pattern| !pattern.is_empty()) {
            paths.extend(matches_of(pattern)?);
        }
    }
    ensure!(!paths.is_empty(), "no input file was given");
    Ok(paths)
}

fn expand_all(patterns: &[String]) -> Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for path in matches(patterns)? {
        if path.is_dir() {
            files.extend(files_in(&path)?);
        } else if path.is_file() {
            files.push(path);
        } else {
            bail!("{} is not a regular file; save its contents to one", path.display());
        }
    }
    // `shards/*` also matches what lies beside the shards.
    if files.iter().any(|file| is_companion(file))
        && files.iter().any(|file| is_shard(file).is_ok_and(|is_shard| is_shard))
    {
        files.retain(|file| !is_companion(file));
    }
    let mut seen = BTreeSet::new();
    if let Some(repeated) = files.iter().find(|&file| !seen.insert(file)) {
        tracing::warn!("{} is named more than once, and is read each time", repeated.display());
    }
    Ok(files)
}

fn matches_of(pattern: &str) -> Result<Vec<PathBuf>> {
    if Path::new(pattern).exists() {
        return Ok(vec![pattern.into()]);
    }
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let mut paths = glob::glob_with(pattern, options)
        .with_context(|| format!("`{pattern}` is neither a file nor a valid pattern"))?
        .collect::<Result<Vec<_>, _>>()?;
    ensure!(!paths.is_empty(), "no file matches `{pattern}`; check the path");
    paths.sort();
    Ok(paths)
}

fn files_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let (mut shards, mut texts, mut folders) = (Vec::new(), Vec::new(), 0);
    for path in entries(folder)? {
        let is_hidden = name_of(&path).starts_with('.');
        if is_hidden || is_companion(&path) {
            continue;
        }
        // A link that leads nowhere is an error, not a file to pass over.
        let kind = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        if kind.is_file() {
            if is_shard(&path)? { shards.push(path) } else { texts.push(path) }
        }
        folders += usize::from(kind.is_dir());
    }
    if !shards.is_empty() {
        warn_of_lost_shards(folder, &texts);
    }
    let folder = folder.display();
    let files = if shards.is_empty() { texts } else { shards };
    ensure!(!files.is_empty(), "the folder {folder} holds no shards and no text files");
    if folders > 0 {
        tracing::warn!("the folders inside {folder} are not read; name them too if they should be");
    }
    Ok(files)
}

/// A shard that was never copied, or is damaged past recognition, must not drop out unnoticed.
fn warn_of_lost_shards(folder: &Path, passed_over: &[PathBuf]) {
    if let Some(first) = passed_over.first() {
        let count = passed_over.len();
        tracing::warn!("passing over {count} file(s) that are not shards: {}", first.display());
    }
    // A manifest that cannot be read is reported when the shards are opened.
    if let Ok(Some(manifest)) = Manifest::load(folder)
        && let Some(missing) = missing_shards(folder, &manifest).next()
    {
        tracing::warn!("{} is listed in the manifest, and is not there", missing.display());
    }
}

pub(crate) fn missing_shards(folder: &Path, manifest: &Manifest) -> impl Iterator<Item = PathBuf> {
    manifest.shards.keys().map(|name| folder.join(name)).filter(|path| !path.exists())
}

pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = (folder.read_dir())
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>())
        .with_context(|| format!("cannot read {}", folder.display()))?;
    paths.sort();
    Ok(paths)
}

pub(crate) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn is_companion(path: &Path) -> bool {
    [MANIFEST_FILE, VOCAB_FILE, "tokenizer.json"].iter().any(|name| path.ends_with(name))
}

pub(crate) fn is_same_file(first: &Path, second: &Path) -> bool {
    let identity = |path: &Path| path.metadata().map(|file| (file.dev(), file.ino())).ok();
    identity(first).is_some_and(|first| Some(first) == identity(second))
}

/// A pattern such as `corpus/*.txt` may match the vocabulary too, which is no text to train on.
pub fn without_vocabulary(mut inputs: Vec<PathBuf>, vocab_file: Option<&Path>) -> Vec<PathBuf> {
    if let Some(vocab_file) = vocab_file.filter(|_| inputs.len() > 1) {
        inputs.retain(|input| !is_same_file(input, vocab_file));
    }
    inputs
}
