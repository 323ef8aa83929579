//! The job's own `coord.toml`: every setting in our own flags, with nothing left to a dialect, the
//! number of ranks or the working folder.

use std::path::{Path, absolute};

use anyhow::{Context, Result};
use coord_coordinator::folder::{JobFolder, SETTINGS_FILE};
use coord_job::{DataSpec, Precision};
use coord_store::Url;
use serde_json::Value as Json;
use toml::{Table, Value};

use super::evaluation::Precedent;
use super::job_files::JobFiles;
use crate::cli::config_file::{FIRST_RANKS_KEY, FORMAT_VERSION, VERSION_KEY, check_version};
use crate::cli::launch_flags::LaunchFlags;
use crate::small_file;

/// The texts that a launch leaves in the job's folder, if it trains.
pub struct Saved {
    pub settings: String,
    pub inputs: Option<String>,
}

/// What the earlier launches of a job have decided.
pub struct Earlier {
    pub global_batch: u32,
    pub first_ranks: Option<u32>,
    pub precision: Option<Precision>,
    pub data: DataSpec,
    pub has_checkpoint: bool,
    pub files: JobFiles,
    pub evaluation: Option<Precedent>,
}

impl Earlier {
    /// `None` if no job has trained in the folder.
    pub fn read(folder: &JobFolder) -> Result<Option<Self>> {
        let Some(recipe) = folder.recipe()? else { return Ok(None) };
        let path = folder.path().join(SETTINGS_FILE);
        // A job resumes without the file too.
        let text = small_file::read_text(&path).unwrap_or_default();
        let settings: Table = text.parse().unwrap_or_default();
        settings.get(VERSION_KEY).map(|version| check_version(&path, version)).transpose()?;
        let get = |key| settings.get(key).cloned();
        Ok(Some(Self {
            global_batch: recipe.global_batch,
            first_ranks: get(FIRST_RANKS_KEY).and_then(|n| n.try_into().ok()).filter(|&n| n > 0),
            precision: get("precision").and_then(|name| name.try_into().ok()),
            files: JobFiles::read(folder, &recipe.data),
            data: recipe.data,
            has_checkpoint: folder.has_checkpoint()?,
            evaluation: Precedent::read(folder, &settings),
        }))
    }
}

/// `flags` are settled, and a local `--init_checkpoint` is absolute already.
pub fn describe(mut flags: LaunchFlags, first_ranks: u32) -> Result<String> {
    (flags.do_train, flags.do_eval) = (Some(flags.trains()), Some(flags.evaluates()));
    flags.num_train_steps = Some(flags.steps());
    anchor_paths(&mut flags)?;
    let mut settings = Table::new();
    let flags = serde_json::to_value(flags).context("a path is not UTF-8")?;
    for (key, value) in flags.as_object().into_iter().flatten() {
        settings.extend(to_toml(value).map(|value| (key.clone(), value)));
    }
    Ok(format!("{VERSION_KEY} = {FORMAT_VERSION}\n{FIRST_RANKS_KEY} = {first_ranks}\n\n{settings}"))
}

fn anchor_paths(flags: &mut LaunchFlags) -> Result<()> {
    let LaunchFlags { output_dir, bert_config_file, vocab_file, nodes, keys, .. } = flags;
    // A tokenizer that is no path is on the hub.
    if let Some(path) = vocab_file.as_mut().filter(|path| path.exists()) {
        *path = absolute(&path)?;
    }
    let paths = [output_dir, bert_config_file, nodes, keys, &mut flags.tensorboard_logdir];
    for path in paths.into_iter().flatten().filter(|path| !Url::is_one(path)) {
        *path = absolute(&path)?;
    }
    for list in [&mut flags.input_file, &mut flags.eval_file] {
        *list = anchored(list)?;
    }
    Ok(())
}

/// The words of `--input_file` or `--eval_file`, from the root. A list stays one word, since its
/// files are then read whatever they are called.
pub fn anchored(words: &[String]) -> Result<Vec<String>> {
    let anchor = |pattern: &str| match pattern {
        _ if pattern == "-" || Url::is_one(pattern) => Ok(pattern.into()),
        // The working folder's name is no part of the glob.
        _ if pattern.contains(['*', '?', '[']) && !Path::new(pattern).exists() => {
            let here = glob::Pattern::escape(&std::env::current_dir()?.to_string_lossy());
            Ok(absolute(Path::new(&here).join(pattern))?.to_string_lossy().into_owned())
        }
        _ => Ok(absolute(pattern)?.to_string_lossy().into_owned()),
    };
    let mut anchored = Vec::new();
    for word in words {
        let list = match Path::new(word).exists() {
            true => vec![word.as_str()],
            false => word.split(',').map(str::trim).filter(|it| !it.is_empty()).collect(),
        };
        let list = list.into_iter().map(anchor).collect::<Result<Vec<String>>>()?;
        match list.iter().any(|pattern| pattern.contains(',')) {
            true => anchored.extend(list),
            false => anchored.push(list.join(",")),
        }
    }
    Ok(anchored)
}

/// `None` for what is not set.
fn to_toml(value: &Json) -> Option<Value> {
    Some(match value {
        Json::Null => return None,
        Json::Array(items) if items.is_empty() => return None,
        Json::Object(items) if items.is_empty() => return None,
        Json::Array(items) => Value::Array(items.iter().filter_map(to_toml).collect()),
        Json::Bool(switch) => Value::Boolean(*switch),
        Json::String(text) => Value::String(text.clone()),
        Json::Number(number) if number.is_f64() => Value::Float(number.as_f64()?),
        Json::Number(number) if number.is_i64() => Value::Integer(number.as_i64()?),
        // TOML has no numbers beyond 2⁶³, and the flags take JSON as text.
        Json::Number(_) | Json::Object(_) => Value::String(value.to_string()),
    })
}
