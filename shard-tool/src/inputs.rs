//! Turns what the user typed into a list of files.

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_corpus::text::{STANDARD_INPUT, Texts, is_stream};
use coord_job::{OrRefuse, refuse};
use coord_records::{MANIFEST_FILE, Manifest, Reader, VOCAB_FILE, is_tfrecord};
use glob::MatchOptions;

/// Links can lead round in a circle.
const MAX_FOLDER_DEPTH: usize = 16;

/// Expands files, globs, lists with commas and folders, sorting each pattern's matches. A folder
/// gives its shards, or else its text files, or else what the folders inside it give.
/// `-` is standard input. Every error is a `Refusal`.
pub fn expand_inputs(patterns: &[String]) -> Result<Vec<PathBuf>> {
    expand_all(patterns).or_refuse()
}

/// Whether a file is a TFRecord file by its contents, or by its name if it is empty or damaged.
/// A pipe is taken for text.
pub fn is_shard(path: &Path) -> Result<bool> {
    let name = name_of(path);
    let extension = name.trim_end_matches(".gz").rsplit_once('.').unwrap_or_default().1;
    let is_named_so = ["tfrecord", "tfrecords", "tf_record"].contains(&extension);
    Ok(!is_stream(path) && (is_tfrecord(path)? || is_named_so))
}

pub(crate) fn open_records(path: &Path) -> Result<Reader> {
    match path == STANDARD_INPUT {
        true => Reader::new(io::stdin(), Path::new("standard input")),
        false => Reader::open(path),
    }
}

/// Refuses what cannot be read as text.
pub(crate) fn require_text(texts: &Texts) -> Result<()> {
    texts.options.check().or_refuse()?;
    for path in &texts.paths {
        if is_shard(path).or_refuse()? {
            refuse!("{} is a TFRecord file, and text is expected here", path.display());
        }
    }
    Ok(())
}

/// Replaces standard input and pipes with copies in `scratch`, which can be read again.
pub fn store_streams(paths: &mut [PathBuf], scratch: &Path) -> Result<()> {
    for (number, path) in paths.iter_mut().filter(|path| is_stream(path)).enumerate() {
        let copy = scratch.join(format!("piped-input-{number}"));
        let copied = File::create(&copy).and_then(|mut output| match *path == *STANDARD_INPUT {
            true => io::copy(&mut io::stdin(), &mut output),
            false => io::copy(&mut File::open(&*path)?, &mut output),
        });
        copied.with_context(|| format!("cannot copy {} to {}", path.display(), copy.display()))?;
        coord_corpus::text::note_copy(path, &copy);
        *path = copy;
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
        if path.is_dir() && !is_stream(&path) {
            let found = files_in(&path, 0)?;
            ensure!(
                !found.is_empty(),
                "the folder {} holds no shards and no text files",
                path.display()
            );
            files.extend(found);
        } else {
            files.push(path);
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
    if pattern == STANDARD_INPUT || Path::new(pattern).exists() {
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

fn files_in(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    ensure!(
        depth <= MAX_FOLDER_DEPTH,
        "{} lies over {MAX_FOLDER_DEPTH} folders deep",
        folder.display()
    );
    let (mut shards, mut texts, mut folders) = (Vec::new(), Vec::new(), Vec::new());
    for path in entries(folder)? {
        let is_hidden = name_of(&path).starts_with('.');
        if is_hidden || is_companion(&path) {
            continue;
        }
        // A link that leads nowhere is an error, not a file to pass over.
        let kind = path.metadata().with_context(|| format!("cannot read {}", path.display()))?;
        if kind.is_file() {
            if is_shard(&path)? { shards.push(path) } else { texts.push(path) }
        } else if kind.is_dir() {
            folders.push(path);
        }
    }
    if !shards.is_empty() {
        warn_of_lost_shards(folder, &texts);
    }
    let mut files = if shards.is_empty() { texts } else { shards };
    if files.is_empty() {
        for inner in folders {
            files.extend(files_in(&inner, depth + 1)?);
        }
    } else if !folders.is_empty() {
        let folder = folder.display();
        tracing::warn!(
            "the folders inside {folder} are not read, since it has files of its own; \
             name them too if they should be, as with '{folder}/**/*.txt'"
        );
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
        && let Some(missing) = manifest.missing_from(folder).next()
    {
        tracing::warn!("{} is listed in the manifest, and is not there", missing.display());
    }
}

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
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
    let identity = |path: &Path| coord_os::files::identity(path, &path.metadata().ok()?).ok();
    identity(first).is_some_and(|first| Some(first) == identity(second))
}

/// A pattern such as `corpus/*.txt` may match the vocabulary too, which is no text to train on.
pub fn without_vocabulary(mut inputs: Vec<PathBuf>, vocab_file: Option<&Path>) -> Vec<PathBuf> {
    if let Some(vocab_file) = vocab_file.filter(|_| inputs.len() > 1) {
        inputs.retain(|input| !is_same_file(input, vocab_file));
    }
    inputs
}
