//! A Hugging Face data set's folder, as it is downloaded or as `save_to_disk` leaves it.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::card::Card;
use super::metadata::check_finished;
use super::rules::Purpose;
use super::splits::Splits;
use super::tree::files_below;
use super::{SHARD_EXTENSIONS, entries, name_of, total_bytes};

/// How far above a folder its data set's card may lie, as for `sample/10BT`.
const MAX_CARD_HEIGHT: usize = 3;
const DOWNLOADS: &str = ".cache/huggingface/download";
/// By their extensions. Of two that are equally common, the later is read.
const FORMATS: [&[&str]; 8] = [
    &["md"],
    &["txt", "raw"],
    &["csv", "tsv"],
    &["json", "jsonl", "ndjson"],
    &["bin"],
    &["arrow"],
    &["parquet"],
    &SHARD_EXTENSIONS,
];

/// A data set from the hub, or a folder within one.
pub struct Download {
    root: PathBuf,
    /// The folder's place within `root`.
    inner: PathBuf,
    card: Option<Card>,
}

impl Download {
    pub fn around(folder: &Path) -> Option<Self> {
        let real = folder.canonicalize().ok()?;
        real.ancestors().take(MAX_CARD_HEIGHT + 1).find_map(|root| {
            let card = Card::of(root).filter(|card| root == real || card.describes_files());
            let is_one = card.is_some()
                || has_train_files(&root.join("data"))
                || root.join("dataset_infos.json").exists()
                || root.join(DOWNLOADS).exists()
                || cache_of(root).is_some();
            let inner = real.strip_prefix(root).ok()?.into();
            is_one.then(|| Self { root: root.into(), inner, card })
        })
    }

    pub fn is_whole(&self) -> bool {
        self.inner == Path::new("")
    }

    /// Hugging Face's client keeps unfinished files out of sight.
    pub fn check_finished(&self) -> Result<()> {
        let blobs = cache_of(&self.root).map(|cache| cache.join("blobs"));
        let place = blobs.unwrap_or_else(|| self.root.join(DOWNLOADS).join(&self.inner));
        let files = files_below(&place, &|_| false).unwrap_or_default();
        files.iter().try_for_each(|file| check_finished(file))
    }

    /// `files` are those below `folder`, without metadata. `None` for a folder within the data set
    /// of which the card says nothing, or that holds only held-out files: it is read as any other.
    pub fn splits(
        &self,
        folder: &Path,
        files: Vec<PathBuf>,
        purpose: Purpose,
    ) -> Result<Option<Splits>> {
        let listed = self.card.as_ref().map(|card| card.splits(folder, &self.inner, &files));
        let has_all_data = self.is_whole() || self.inner == Path::new("data");
        let mut splits = listed.transpose()?.flatten();
        if splits.is_none() && has_all_data {
            let guessed = splits.insert(by_file_names(files));
            if purpose == Purpose::Training && !guessed.train.is_empty() {
                guessed.check_others(&folder.to_string_lossy())?;
            }
        }
        Ok(splits.filter(|it| self.is_whole() || !it.train.is_empty()))
    }
}

/// As `push_to_hub` names them.
fn has_train_files(folder: &Path) -> bool {
    coord_os::files::entries(folder)
        .any(|entry| entry.file_name().to_string_lossy().starts_with("train-"))
}

/// As in `datasets`, only the files of the most common format are data.
fn by_file_names(files: Vec<PathBuf>) -> Splits {
    let format = |file: &PathBuf| {
        let name = name_of(file).to_lowercase();
        let mut extensions = name.split('.').skip(1).collect::<Vec<_>>().into_iter().rev();
        extensions.find_map(|it| FORMATS.iter().position(|format| format.contains(&it)))
    };
    let bytes = |is_markdown: bool| {
        total_bytes(files.iter().filter(|file| (format(file) == Some(0)) == is_markdown))
    };
    let mut counts = [0; FORMATS.len()];
    files.iter().filter_map(format).for_each(|format| counts[format] += 1);
    // Markdown mostly tells of the data, unless it is the bulk.
    if bytes(true) <= bytes(false) {
        counts[0] = 0;
    }
    let best = (0..FORMATS.len()).filter(|&it| counts[it] > 0).max_by_key(|&it| counts[it]);
    let is_script = |file: &Path| file.extension().is_some_and(|it| it == "py" || it == "sh");
    let is_data = |file: &PathBuf| format(file) == best && !is_script(file);
    let (data, other): (Vec<_>, Vec<_>) = files.into_iter().partition(is_data);
    let mut splits =
        Splits::by_file_names(&data, true).unwrap_or(Splits { train: data, ..Splits::default() });
    splits.other.extend(other);
    splits
}

/// The data set's folder in the hub's cache, if `root` is one of its snapshots.
fn cache_of(root: &Path) -> Option<&Path> {
    let cache = root.parent().filter(|it| it.ends_with("snapshots"))?.parent()?;
    name_of(cache).starts_with("datasets--").then_some(cache)
}

/// The files of a data set's folder in the hub's cache, which holds them twice.
pub fn snapshot_in(folder: &Path) -> Result<Option<PathBuf>> {
    let snapshots = folder.join("snapshots");
    if !snapshots.is_dir() || !folder.join("blobs").is_dir() {
        return Ok(None);
    }
    if let Ok(main) = fs::read_to_string(folder.join("refs/main")) {
        return Ok(Some(snapshots.join(main.trim())));
    }
    let mut all = entries(&snapshots)?;
    ensure!(all.len() == 1, "name one of the folders in {}", snapshots.display());
    Ok(all.pop())
}

/// The files of a saved `Dataset`. Others beside them are caches of `map` and `filter`.
pub fn saved_files(folder: &Path) -> Result<Option<Vec<PathBuf>>> {
    let state = folder.join("state.json");
    let Some(listed) = list_in(&state, "_data_files") else { return Ok(None) };
    let file = |entry: &Value| {
        let file = folder.join(entry["filename"].as_str().unwrap_or_default());
        ensure!(
            file.is_file(),
            "{} is listed in {}, and is not there. Copy it, or run save_to_disk again",
            file.display(),
            state.display()
        );
        Ok(file)
    };
    listed.iter().map(file).collect::<Result<_>>().map(Some)
}

/// The splits of a saved `DatasetDict`.
pub fn saved_splits(folder: &Path) -> Result<Option<Splits>> {
    let Some(names) = list_in(&folder.join("dataset_dict.json"), "splits") else { return Ok(None) };
    let mut files = Vec::new();
    for name in names.iter().filter_map(Value::as_str) {
        let split = folder.join(name);
        let saved = saved_files(&split)?.with_context(|| {
            format!(
                "{} has no sound state.json. Copy it, or run save_to_disk again",
                split.display()
            )
        })?;
        files.extend(saved.into_iter().map(|file| (name.to_owned(), file)));
    }
    Ok(Some(Splits::by_split_names(files)))
}

/// `None` for another program's file of that name.
fn list_in(path: &Path, key: &str) -> Option<Vec<Value>> {
    let mut json: Value = serde_json::from_str(&coord_os::text::read(path).ok()?).ok()?;
    json.get_mut(key)?.as_array_mut().map(std::mem::take)
}
