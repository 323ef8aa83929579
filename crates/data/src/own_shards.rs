//! Shards that launch makes in the job's folder, once.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow};
use coord_config::flags::job_of;
use coord_folder::{DifferentJob, JobFolder, Location};
use coord_os::files::{cannot_write, entries, rename, sync};
use coord_shard_tool::megatron_index;
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

/// The same for any number of ranks, so that the run is too.
pub const SHARDS: usize = 64;
const TRAINING_SHARDS: &str = "shards";
/// Says what the shards beside it were made from.
const SOURCE_FILE: &str = ".source.json";
pub(crate) const EVAL_FRACTION_KEY: &str = "--eval_fraction";
/// Once a job has trained, these are checked against the tokenizer that lies beside its shards.
const TOKENIZER_KEYS: [&str; 3] = ["vocabulary", "--do_lower_case", "qwen2"];
/// A fork keeps these, since they shape its model's records or its place in the data.
const UNFORKABLE_KEYS: [&str; 6] = [
    "layout",
    "--seed",
    "--max_seq_length",
    "--masked_lm_prob",
    "--max_predictions_per_seq",
    "--do_whole_word_mask",
];

/// The place in the job's folder for either one source's training shards or its held-out ones.
#[derive(Clone)]
pub struct OwnShards {
    pub folder: Location,
    source: Option<String>,
    is_held_out: bool,
    has_trained: bool,
    /// The checkpoint that the job is being forked from.
    fork_from: Option<PathBuf>,
}

impl OwnShards {
    pub fn of(folder: &JobFolder, fork_from: Option<&Path>) -> Result<Self> {
        Ok(Self {
            folder: folder.location(),
            source: None,
            is_held_out: false,
            fork_from: fork_from.map(Path::to_owned),
            has_trained: folder.recipe()?.is_some(),
        })
    }

    /// For shards that are only evaluated on, which may change while the job stays the same.
    pub fn held_out(&self) -> Self {
        Self { is_held_out: true, ..self.clone() }
    }

    pub(crate) fn of_source(&self, source: &Option<String>) -> Self {
        Self { source: source.clone(), ..self.clone() }
    }

    /// Of the shards' folder.
    fn name(&self) -> String {
        format!("{}{}", if self.is_held_out { "eval-" } else { "" }, folder_name(&self.source))
    }

    pub(crate) fn are_for_training(&self) -> bool {
        !self.is_held_out
    }

    /// Whether these are for the data that the job has trained on, which may not change.
    pub(crate) fn are_fixed(&self) -> bool {
        self.has_trained && self.are_for_training()
    }

    /// The folders that may hold the tokenizer that the job has trained with, the most exact first.
    pub(crate) fn tokenizer_folders(&self) -> Result<Vec<PathBuf>> {
        let (mut folders, checkpoint) = match &self.fork_from {
            Some(checkpoint) => (made_in(job_of(checkpoint)), Some(checkpoint.clone())),
            None if self.has_trained => {
                (made_in(&self.folder.path()), self.folder.newest_checkpoint()?)
            }
            None => (vec![], self.folder.newest_checkpoint()?),
        };
        folders.extend(checkpoint);
        Ok(folders)
    }

    /// Has an error name the job's folder in place of a file in its scratch folder.
    pub fn without_scratch(&self, error: anyhow::Error) -> anyhow::Error {
        let message = format!("{error:#}");
        let scratch = self.folder.scratch().display().to_string();
        let Some((before, after)) = message.split_once(&scratch) else { return error };
        let rest = after.trim_start_matches(|c| ![' ', ':', ';', ','].contains(&c));
        anyhow!("{before}a temporary file in {}{rest}", self.folder.path().display())
    }

    /// The folder that shards are written into, before they are whole.
    pub(crate) fn draft(&self) -> PathBuf {
        self.folder.scratch().join(self.name())
    }

    /// The shards of `source`, which is everything that decides them. Unless they are there,
    /// `make` writes them into [`Self::draft`].
    pub(crate) fn shards(
        &self,
        source: &Value,
        make: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<PathBuf>> {
        let folder = || self.folder.path().join(self.name());
        if !self.can_reuse(&folder(), source)? {
            let draft = self.draft();
            match self.parents(source) {
                Some(made) => share(&made, &draft).with_context(|| cannot_write(&folder()))?,
                None => make()?,
            }
            fs::write(draft.join(SOURCE_FILE), source.to_string())?;
            sync(&draft.join(SOURCE_FILE))?;
            let _ = fs::remove_dir_all(folder());
            rename(draft, folder())
                .with_context(|| format!("cannot create {}", folder().display()))?;
        }
        shards_in(&folder())
    }

    /// The folder in which the job that is being forked has the shards of `source`.
    fn parents(&self, source: &Value) -> Option<PathBuf> {
        let is_same = |folder: &PathBuf| {
            let changes = source_in(folder).map(|stored| changed_keys(&stored, source));
            changes.is_some_and(|keys| keys.iter().all(|key| TOKENIZER_KEYS.contains(key)))
        };
        made_in(job_of(self.fork_from.as_ref()?)).into_iter().find(is_same)
    }

    /// What the shards that the job has trained on were made from.
    pub(crate) fn trained_source(&self) -> Option<Value> {
        source_in(made_in(&self.folder.path()).first()?).filter(|_| self.has_trained)
    }

    /// False if there are no shards yet, or only ones of ours on which nothing was trained.
    fn can_reuse(&self, folder: &Path, source: &Value) -> Result<bool> {
        if !folder.exists() {
            return Ok(false);
        }
        let stored = source_in(folder).with_context(|| {
            format!("{} is in the way of the shards for this text. Give it as --input_file, or choose another --output_dir", folder.display())
        })?;
        let mut changed = changed_keys(&stored, source);
        changed.retain(|key| !(self.are_fixed() && TOKENIZER_KEYS.contains(key)));
        if self.are_fixed() && !changed.is_empty() {
            let difference = format!("its shards were made with another {}", changed.join(" and "));
            let can_fork = !changed.iter().any(|key| UNFORKABLE_KEYS.contains(key));
            return Err(DifferentJob::new(self.folder.path(), difference, can_fork).into());
        }
        Ok(changed.is_empty())
    }
}

/// The hashes of the texts that the job in `folder` made its shards of.
pub fn stored_hashes(folder: &Path, source: &Option<String>) -> Option<Vec<u64>> {
    serde_json::from_value(source_in(&folder.join(folder_name(source)))?.get("text")?.clone()).ok()
}

/// The share that it held out of them.
pub fn stored_eval_fraction(folder: &Path, source: &Option<String>) -> Option<f64> {
    Some(source_in(&folder.join(folder_name(source)))?[EVAL_FRACTION_KEY].as_f64().unwrap_or(0.0))
}

fn folder_name(source: &Option<String>) -> String {
    source.as_ref().map_or(TRAINING_SHARDS.into(), |name| format!("{TRAINING_SHARDS}-{name}"))
}

/// The folders of training shards that a job has made.
fn made_in(job: &Path) -> Vec<PathBuf> {
    let named =
        entries(job).filter(|it| it.file_name().to_string_lossy().starts_with(TRAINING_SHARDS));
    let mut folders: Vec<_> =
        named.map(|it| it.path()).filter(|it| source_in(it).is_some()).collect();
    folders.sort();
    folders
}

pub(crate) fn shards_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut shards =
        fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    shards.retain(|path| path.extension().is_some_and(|extension| extension == "tfrecord"));
    shards.sort();
    Ok(shards)
}

fn changed_keys<'a>(stored: &Value, source: &'a Value) -> Vec<&'a str> {
    let keys = source.as_object().into_iter().flatten();
    keys.filter(|(key, value)| stored[key] != **value).map(|(key, _)| key.as_str()).collect()
}

/// Shards never change, so a hard link is as good as a copy and takes no space.
fn share(from: &Path, to: &Path) -> std::io::Result<()> {
    fs::create_dir(to)?;
    for entry in fs::read_dir(from)? {
        let name = entry?.file_name();
        let (file, copy) = (from.join(&name), to.join(&name));
        let is_shard = file.extension().is_some_and(|extension| extension == "tfrecord");
        if file.is_dir() {
            share(&file, &copy)?;
        } else if !(is_shard && fs::hard_link(&file, &copy).is_ok()) {
            fs::copy(&file, &copy).and_then(|_| sync(&copy))?;
        }
    }
    sync(to)
}

fn source_in(folder: &Path) -> Option<Value> {
    serde_json::from_slice(&fs::read(folder.join(SOURCE_FILE)).ok()?).ok()
}

/// Files count by their contents, not their names. A launch reads each only once for this.
pub fn hash(path: &Path) -> Result<u64> {
    static KNOWN: Mutex<BTreeMap<(PathBuf, [i64; 4]), u64>> = Mutex::new(BTreeMap::new());
    let cannot_read = |path: &Path| format!("cannot read {}", path.display());
    let metadata = path.metadata().with_context(|| cannot_read(path))?;
    let key = (path.to_owned(), coord_os::files::change_times(&metadata));
    if let Some(&known) = KNOWN.lock().unwrap().get(&key) {
        return Ok(known);
    }
    let mut hasher = Xxh3::new();
    for part in [path.to_owned()].into_iter().chain(megatron_index(path)) {
        let copied = File::open(&part).and_then(|mut file| std::io::copy(&mut file, &mut hasher));
        copied.with_context(|| cannot_read(&part))?;
    }
    KNOWN.lock().unwrap().insert(key, hasher.digest());
    Ok(hasher.digest())
}
