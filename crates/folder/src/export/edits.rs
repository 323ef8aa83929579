//! Saves the configuration and tokenizer files of an export, where the next one would lose an edit.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use coord_checkpoint::{CONFIG_FILE, GENERATION_FILE};
use coord_job::TOKENIZER_FILES;
use coord_os::files::{cannot_write, sync};
use serde_json::{Map, Value};

use super::CHAT_TEMPLATE_FILE;

const REPLACED_FOLDER: &str = "replaced";

/// A job always exports the same such files, so one in `earlier` that `draft` lacks or has otherwise
/// is the user's, or else an earlier release's.
pub fn save(earlier: &Path, draft: &Path, job_folder: &Path) -> Result<()> {
    let mut places =
        (1..).map(|number: u64| job_folder.join(REPLACED_FOLDER).join(number.to_string()));
    let place = places.find(|place| !place.exists()).unwrap_or_default();
    for name in TOKENIZER_FILES.into_iter().chain([CONFIG_FILE, GENERATION_FILE]) {
        let Ok(old) = fs::read(earlier.join(name)) else { continue };
        let is_kept = match fs::read(draft.join(name)) {
            Ok(new) => new == old || name == CONFIG_FILE && settings(&new) == settings(&old),
            Err(_) => name == CHAT_TEMPLATE_FILE,
        };
        if is_kept {
            continue;
        }
        let copy = place.join(name);
        let save = || {
            fs::create_dir_all(&place)?;
            fs::copy(earlier.join(name), &copy)?;
            sync(&copy).and_then(|()| sync(&place))
        };
        save().with_context(|| cannot_write(&copy))?;
        tracing::warn!("the new export replaces your {name}, which is kept as {}", copy.display());
    }
    Ok(())
}

/// Without the keys that tell how and by what the weights were stored.
fn settings(config: &[u8]) -> Option<Map<String, Value>> {
    let mut keys: Map<_, _> = serde_json::from_slice(config).ok()?;
    keys.retain(|key, _| !["dtype", "torch_dtype", "transformers_version"].contains(&key.as_str()));
    Some(keys)
}
