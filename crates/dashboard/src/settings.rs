//! The settings in which jobs differ.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::{Value, json};

/// These differ between any two jobs, or say nothing of one.
const LEFT_OUT: [&str; 2] = ["output_dir", "format_version"];

#[derive(Serialize)]
pub struct Difference {
    name: String,
    /// One for each job, which is `None` if it has no such setting.
    values: Vec<Option<String>>,
}

/// Those of `coord.toml`, and the model's. If a job has no such file, all are known by their recipes.
pub fn differences(folders: &[PathBuf]) -> Vec<Difference> {
    let flags = |folder: &PathBuf| toml::from_str(&coord_folder::settings_in(folder)?).ok();
    let flags: Option<Vec<Value>> = folders.iter().map(flags).collect();
    let of_job = |(index, folder): (usize, &PathBuf)| {
        settings(folder, flags.as_ref().map(|all| &all[index]))
    };
    let jobs = Vec::from_iter(folders.iter().enumerate().map(of_job));
    let names = BTreeSet::from_iter(jobs.iter().flat_map(BTreeMap::keys));
    let compare = |name: &String| {
        let values = Vec::from_iter(jobs.iter().map(|job| job.get(name).cloned()));
        let differs =
            values.iter().any(|value| *value != values[0]) && !LEFT_OUT.contains(&&**name);
        differs.then(|| Difference { name: name.clone(), values })
    };
    names.into_iter().filter_map(compare).collect()
}

fn settings(folder: &Path, flags: Option<&Value>) -> BTreeMap<String, String> {
    let mut all = BTreeMap::new();
    flatten("", flags.unwrap_or(&Value::Null), &mut all);
    if let Ok(Some(recipe)) = coord_folder::recipe_in(folder) {
        flatten("model", &recipe.model.config, &mut all);
        if flags.is_none() {
            let rest = json!({
                "seed": recipe.seed,
                "train_batch_size": recipe.global_batch,
                "optimizer": recipe.optimizer,
            });
            flatten("", &rest, &mut all);
        }
    }
    all
}

fn flatten(name: &str, value: &Value, all: &mut BTreeMap<String, String>) {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
    match value {
        Value::Null => {}
        Value::Object(fields) => {
            for (key, field) in fields {
                flatten(format!("{name}.{key}").trim_start_matches('.'), field, all);
            }
        }
        Value::Array(items) => {
            _ = all.insert(name.into(), Vec::from_iter(items.iter().map(text)).join(", "))
        }
        _ => _ = all.insert(name.into(), text(value)),
    }
}
