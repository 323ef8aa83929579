//! Goes through the folders and files that one pattern matches.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use coord_corpus::text::is_stream;
use coord_os::files::cannot_read;
use coord_records::{MANIFEST_FILE, Manifest};

use super::data_set::{Download, saved_files, saved_splits, snapshot_in};
use super::metadata::{
    check_finished, input_for, is_companion, is_hidden, is_job_folder, megatron_tokens,
    tells_of_data,
};
use super::pattern::Pattern;
use super::rules::{Purpose, Rules};
use super::splits::Splits;
use super::tree::{check_depth, files_below};
use super::{entries, first_of, folder_of, identity, is_same_file, is_shard, name_of, total_bytes};

#[derive(Default)]
pub struct Found {
    /// Only their names can tell of splits.
    pub files: Vec<PathBuf>,
    pub data_sets: Vec<Splits>,
    pub metadata: Vec<PathBuf>,
    /// What `--eval_file` names.
    pub held_out: Vec<PathBuf>,
}

struct Walk<'a> {
    rules: &'a Rules,
    /// Those of the command's own files and folders that the pattern does not lead into.
    own: HashSet<(u64, u64)>,
    is_held_out: &'a dyn Fn(&Path) -> bool,
    /// Of a job's folder, only the shards can be meant, as in `runs/*/shards`.
    enters_jobs: bool,
    found: Found,
}

pub fn walk(pattern: &Pattern, rules: &Rules) -> Result<Found> {
    let base = pattern.base();
    let real = base.canonicalize().unwrap_or_default();
    let own = rules.own.iter().filter(|own| !real.ancestors().any(|it| is_same_file(it, own)));
    let mut walk = Walk {
        rules,
        own: own.filter_map(|own| identity(own)).collect(),
        is_held_out: &rules.held_out_test(),
        enters_jobs: pattern.text.contains("shards") && !pattern.is_literal(),
        found: Found::default(),
    };
    let is_data_set = || {
        base.join("dataset_dict.json").exists()
            || base.join("state.json").exists() && base.join("dataset_info.json").exists()
            || Download::around(base).is_some_and(|it| it.is_whole())
    };
    let text = Path::new(&pattern.text);
    let wildcards = text.strip_prefix(base).unwrap_or(text);
    let is_all_of_base = ["*", "**", "**/*"].iter().any(|it| wildcards == Path::new(it));
    if pattern.is_literal() || is_all_of_base && is_data_set() {
        walk.folder(base, 0)?;
    } else {
        walk.matches(pattern)?;
    }
    let mut seen = HashSet::new();
    walk.found.files.retain(|file| seen.insert(file.clone()));
    Ok(walk.found)
}

impl Walk<'_> {
    fn matches(&mut self, pattern: &Pattern) -> Result<()> {
        let base = pattern.base();
        let spelled = name_of(Path::new(&pattern.text));
        for path in &pattern.matches {
            let mut inner = path.ancestors().take_while(|it| *it != base && *it != "");
            if inner.any(|it| self.is_own(it)) {
                continue;
            } else if path.is_dir() && !is_stream(path) {
                self.folder(path, 1)?;
            } else if name_of(path) == spelled || self.is_data(path)? {
                // A name that is spelled out, as in `*/README.md`, is meant.
                let file = input_for(path);
                if !self.holds_out(&file) {
                    self.found.files.push(file);
                }
            }
        }
        Ok(())
    }

    fn folder(&mut self, folder: &Path, depth: usize) -> Result<()> {
        check_depth(folder, depth)?;
        if let Some(snapshot) = snapshot_in(folder)? {
            return self.folder(&snapshot, depth + 1);
        } else if let Some(mut files) = saved_files(folder)? {
            files.retain(|file| !self.holds_out(file));
            self.found.files.extend(files);
            return Ok(());
        } else if let Some(mut splits) = self.data_set(folder, depth)? {
            splits.parts().into_iter().for_each(|it| it.retain(|file| !self.holds_out(file)));
            self.found.data_sets.push(splits);
            return Ok(());
        }
        let mut shards = Vec::new();
        let mut texts = Vec::new();
        let mut folders = Vec::new();
        for path in entries(folder)? {
            if is_hidden(&path) || self.is_own(&path) {
                continue;
            } else if path.is_dir() {
                folders.push(path);
            } else if self.is_whole_input(&path)? && !self.holds_out(&path) {
                if is_shard(&path)? { shards.push(path) } else { texts.push(path) }
            }
        }
        if !shards.is_empty() {
            warn_of_lost_shards(folder, &texts);
        }
        let are_texts = shards.is_empty();
        let files = if are_texts { texts } else { shards };
        if files.is_empty() {
            return folders.iter().try_for_each(|inner| self.folder(inner, depth + 1));
        } else if !folders.is_empty() {
            let shown = folder.display();
            let glob = folder.join("*");
            let advice = format!("Name '{0}/' for the folders, or '{0}' for both", glob.display());
            ensure!(
                !are_texts || self.bytes_below(&folders) <= total_bytes(&files),
                "{shown} has files of its own ({}), and more in the folders inside it ({}). {advice}, or name the files",
                first_of(&files),
                first_of(&folders)
            );
            tracing::warn!(
                "the folders inside {shown} are not read, since it has files of its own. {advice}"
            );
        }
        self.found.files.extend(files);
        Ok(())
    }

    /// Of what could be read in place of the text beside `folders`. Shards were made of that text.
    fn bytes_below(&self, folders: &[PathBuf]) -> u64 {
        let is_skipped = |it: &Path| self.is_own(it) || it.join(MANIFEST_FILE).exists();
        let folders = folders.iter().filter(|folder| !is_skipped(folder));
        let mut files: Vec<_> =
            folders.flat_map(|it| files_below(it, &is_skipped)).flatten().collect();
        files.retain(|file| !tells_of_data(file) && !(self.is_held_out)(file));
        total_bytes(&files)
    }

    fn data_set(&mut self, folder: &Path, depth: usize) -> Result<Option<Splits>> {
        if self.rules.purpose == Purpose::Listing {
            return Ok(None);
        } else if let Some(splits) = saved_splits(folder)? {
            return Ok(Some(splits));
        }
        // The folders inside a named one are not each a choice of config.
        let Some(download) = Download::around(folder).filter(|it| it.is_whole() || depth == 0)
        else {
            return Ok(None);
        };
        download.check_finished()?;
        let noted = self.found.metadata.len();
        let mut files = Vec::new();
        for file in files_below(folder, &|inner| self.is_own(inner))? {
            if !self.is_own(&file) && self.is_whole_input(&file)? {
                files.push(file);
            }
        }
        let splits = download.splits(folder, files, self.rules.purpose)?;
        if splits.is_none() {
            self.found.metadata.truncate(noted);
        }
        Ok(splits)
    }

    fn is_own(&self, path: &Path) -> bool {
        identity(path).is_some_and(|it| self.own.contains(&it))
            || !self.enters_jobs && is_job_folder(path)
    }

    /// For a folder's entry. Megatron's index goes with its tokens.
    fn is_whole_input(&mut self, path: &Path) -> Result<bool> {
        // A link that leads nowhere is an error, not a file to pass over.
        let kind = || path.metadata().with_context(|| cannot_read(path));
        Ok(self.is_data(path)? && kind()?.is_file() && megatron_tokens(path).is_none())
    }

    fn is_data(&mut self, file: &Path) -> Result<bool> {
        let name = name_of(file);
        // Uni-Core's vocabulary has too common a name to go by that alone.
        let is_dictionary = name == "dict.txt"
            && self.rules.own.iter().any(|own| is_same_file(own, &folder_of(file).join(".")));
        if is_companion(&name) || is_dictionary {
            return Ok(false);
        } else if tells_of_data(file) {
            self.found.metadata.push(file.into());
            return Ok(false);
        }
        check_finished(file).map(|()| true)
    }

    /// Notes the file if `--eval_file` names it.
    fn holds_out(&mut self, file: &Path) -> bool {
        let is_held_out = (self.is_held_out)(file);
        self.found.held_out.extend(is_held_out.then(|| file.into()));
        is_held_out
    }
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
