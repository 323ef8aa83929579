//! Shards that launch makes in the job's folder, once.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, anyhow, ensure};
use coord_folder::{JobFolder, Location};
use coord_shard_tool::megatron_index;
use serde_json::Value;
use xxhash_rust::xxh3::Xxh3;

/// The same for any number of ranks, so that the run is too.
pub const SHARDS: usize = 64;
const TRAINING_SHARDS: &str = "shards";
/// Says what the shards beside it were made from.
const SOURCE_FILE: &str = ".source.json";
/// Once a job has trained, these are checked against the tokenizer that lies beside its shards.
const TOKENIZER_KEYS: [&str; 2] = ["vocabulary", "--do_lower_case"];

/// The place in the job's folder for either its training shards or its held-out ones.
#[derive(Clone)]
pub struct OwnShards {
    pub folder: Location,
    /// Of the shards' folder.
    name: &'static str,
    has_trained: bool,
}

impl OwnShards {
    pub fn of(folder: &JobFolder) -> Result<Self> {
        Ok(Self {
            folder: folder.location(),
            name: TRAINING_SHARDS,
            has_trained: folder.recipe()?.is_some(),
        })
    }

    /// For shards that are only evaluated on, which may change while the job stays the same.
    pub fn held_out(&self) -> Self {
        Self { name: "eval-shards", ..self.clone() }
    }

    pub(crate) fn are_for_training(&self) -> bool {
        self.name == TRAINING_SHARDS
    }

    /// Whether these are for the data that the job has trained on, which may not change.
    pub(crate) fn are_fixed(&self) -> bool {
        self.has_trained && self.are_for_training()
    }

    /// The folders that may hold the tokenizer that the job has trained with, the most exact first.
    pub(crate) fn tokenizer_folders(&self) -> Result<Vec<PathBuf>> {
        let own = self.trained_source().map(|_| self.folder.path().join(TRAINING_SHARDS));
        Ok(own.into_iter().chain(self.folder.newest_checkpoint()?).collect())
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
        self.folder.scratch().join(self.name)
    }

    /// The shards of `source`, which is everything that decides them. Unless they are there,
    /// `make` writes them into [`Self::draft`].
    pub(crate) fn shards(
        &self,
        source: &Value,
        make: impl FnOnce() -> Result<()>,
    ) -> Result<Vec<PathBuf>> {
        let folder = || self.folder.path().join(self.name);
        if !self.can_reuse(&folder(), source)? {
            make()?;
            let draft = self.draft();
            fs::write(draft.join(SOURCE_FILE), source.to_string())?;
            coord_os::files::sync(&draft.join(SOURCE_FILE))?;
            let _ = fs::remove_dir_all(folder());
            fs::rename(draft, folder())
                .with_context(|| format!("cannot create {}", folder().display()))?;
        }
        let mut shards =
            fs::read_dir(folder())?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        shards.retain(|path| path.extension().is_some_and(|extension| extension == "tfrecord"));
        shards.sort();
        Ok(shards)
    }

    /// What the shards that the job has trained on were made from.
    pub(crate) fn trained_source(&self) -> Option<Value> {
        source_in(&self.folder.path().join(TRAINING_SHARDS)).filter(|_| self.has_trained)
    }

    /// False if there are no shards yet, or only ones of ours on which nothing was trained.
    fn can_reuse(&self, folder: &Path, source: &Value) -> Result<bool> {
        if !folder.exists() {
            return Ok(false);
        }
        let stored = source_in(folder).with_context(|| {
            format!("{} is in the way of the shards for this text. Give it as --input_file, or choose another --output_dir", folder.display())
        })?;
        let changed =
            source.as_object().into_iter().flatten().filter(|(key, value)| stored[key] != **value);
        let mut changed: Vec<_> = changed.map(|(key, _)| key.as_str()).collect();
        changed.retain(|key| !(self.are_fixed() && TOKENIZER_KEYS.contains(key)));
        ensure!(
            changed.is_empty() || !self.are_fixed(),
            "{} holds a different job: its shards were made with another {}. Resume it with its own settings, or choose another --output_dir, where --init_checkpoint can name its model",
            self.folder.path().display(),
            changed.join(" and ")
        );
        Ok(changed.is_empty())
    }
}

/// The hashes of the texts that the job in `folder` made its shards of.
pub fn stored_hashes(folder: &Path) -> Option<Vec<u64>> {
    serde_json::from_value(source_in(&folder.join(TRAINING_SHARDS))?.get("text")?.clone()).ok()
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
