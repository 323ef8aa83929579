//! Turns what the user typed into a list of files.

mod card;
mod data_set;
mod metadata;
mod named;
mod pattern;
mod rules;
mod selection;
mod splits;
mod tree;
mod walk;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_corpus::text::{STANDARD_INPUT, Texts, is_stream};
use coord_job::{OrRefuse, first_few, refuse};
use coord_os::files::cannot_read;
use coord_records::{Reader, is_tfrecord};

pub use metadata::{is_companion, is_metadata, megatron_index};
pub use pattern::Pattern;
pub use rules::{Purpose, Rules};
pub use selection::Selection;

const SHARD_EXTENSIONS: [&str; 3] = ["tfrecord", "tfrecords", "tf_record"];

/// Every file that globs, lists with commas and folders give, of whatever split.
/// `-` is standard input. Every error is a `Refusal`.
pub fn expand_inputs(words: &[String]) -> Result<Vec<PathBuf>> {
    announced(words, &Rules { purpose: Purpose::Listing, ..Rules::default() })
}

/// Likewise, but only what is to be trained on. `own` are the command's other files and folders.
pub fn training_inputs(words: &[String], own: &[&Path]) -> Result<Vec<PathBuf>> {
    announced(words, &Rules { own: own.iter().map(PathBuf::from).collect(), ..Rules::default() })
}

fn announced(words: &[String], rules: &Rules) -> Result<Vec<PathBuf>> {
    let selection = Pattern::all(words).and_then(|it| Selection::of(&it, rules)).or_refuse()?;
    selection.announce(false);
    Ok(selection.files)
}

/// Whether a file is a TFRecord file by its contents, or by its name if it is empty or damaged.
/// A pipe is taken for text.
pub fn is_shard(path: &Path) -> Result<bool> {
    let name = name_of(path);
    let extension = name.trim_end_matches(".gz").rsplit_once('.').unwrap_or_default().1;
    let is_named_so = SHARD_EXTENSIONS.contains(&extension);
    Ok(!is_stream(path) && megatron_index(path).is_none() && (is_tfrecord(path)? || is_named_so))
}

pub(crate) fn open_records(path: &Path) -> Result<Reader> {
    match path == STANDARD_INPUT {
        true => Reader::new(io::stdin(), Path::new("standard input")),
        false => Reader::open(path),
    }
}

/// Refuses what cannot be read as text.
pub(crate) fn require_text(texts: &Texts) -> Result<()> {
    for path in &texts.paths {
        if is_shard(path).or_refuse()? {
            refuse!("{} is a TFRecord file, and text is expected here", path.display());
        }
    }
    texts.check().or_refuse()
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

pub(crate) fn folder_of(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

pub(crate) fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut paths = (folder.read_dir())
        .and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>, _>>())
        .with_context(|| cannot_read(folder))?;
    paths.sort();
    Ok(paths)
}

pub(crate) fn name_of(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    coord_os::files::identity(path, &path.metadata().ok()?).ok()
}

pub(crate) fn is_same_file(first: &Path, second: &Path) -> bool {
    identity(first).is_some_and(|first| Some(first) == identity(second))
}

/// The innermost folder that holds all of `files`.
fn common_folder(files: &[PathBuf]) -> &Path {
    let mut folders = files.first().into_iter().flat_map(|first| first.ancestors().skip(1));
    folders.find(|it| files.iter().all(|file| file.starts_with(it))).unwrap_or(Path::new(""))
}

/// A pattern such as `corpus/*.txt` may match the vocabulary too, which is no text to train on.
pub fn without_vocabulary(mut inputs: Vec<PathBuf>, vocab_file: Option<&Path>) -> Vec<PathBuf> {
    if let Some(vocab_file) = vocab_file.filter(|_| inputs.len() > 1) {
        inputs.retain(|input| !is_same_file(input, vocab_file));
    }
    inputs
}

pub(crate) fn total_bytes<'a>(files: impl IntoIterator<Item = &'a PathBuf>) -> u64 {
    files.into_iter().flat_map(|file| file.metadata()).map(|it| it.len()).sum()
}

/// The first few of `files`, for a message.
pub fn first_of(files: impl IntoIterator<Item = impl AsRef<Path>>) -> String {
    first_few(files.into_iter().map(|file| file.as_ref().display().to_string()), 3)
}
