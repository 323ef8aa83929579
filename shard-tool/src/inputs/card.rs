//! The YAML header of a data set's `README.md`.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use glob::{MatchOptions, Pattern};
use yaml_rust2::{Yaml, YamlLoader};

use super::common_folder;
use super::splits::Splits;

const CARD_FILE: &str = "README.md";
/// A card with thousands of configs has a few megabytes.
const MAX_BYTES: u64 = 64 << 20;
/// Other Markdown files have headers too, but without these.
const KEYS: [&str; 9] = [
    "configs",
    "dataset_info",
    "license",
    "language",
    "pretty_name",
    "task_categories",
    "size_categories",
    "source_datasets",
    "annotations_creators",
];
const CONFIGS_SHOWN: usize = 20;

pub struct Card {
    path: PathBuf,
    header: String,
}

struct Config {
    name: String,
    is_default: bool,
    /// With their splits, if the card gives them.
    files: Vec<(Option<String>, PathBuf)>,
}

impl Card {
    pub fn of(folder: &Path) -> Option<Self> {
        let (path, mut text) = (folder.join(CARD_FILE), Vec::new());
        File::open(&path).ok()?.take(MAX_BYTES).read_to_end(&mut text).ok()?;
        let text = coord_os::text::decode_lossy(&text);
        let mut lines = text.trim_start().lines();
        let is_fence = |line: &str| line.trim_end() == "---";
        lines.next().filter(|line| is_fence(line))?;
        let header: Vec<_> = lines.take_while(|line| !is_fence(line)).collect();
        let mut keys = header.iter().filter_map(|line| Some(line.split_once(':')?.0));
        keys.any(|key| KEYS.contains(&key)).then(|| Self { path, header: header.join("\n") })
    }

    /// A project's own `README.md` may name a licence too, but has neither of these.
    pub fn describes_files(&self) -> bool {
        self.has("configs:") || self.has("dataset_info:")
    }

    fn has(&self, key: &str) -> bool {
        self.header.lines().any(|line| line.starts_with(key))
    }

    /// The splits of the one config that is meant, or `None` if no config has any of `files`.
    /// They lie in `folder`, which is at `inner` within the data set.
    pub fn splits(&self, folder: &Path, inner: &Path, files: &[PathBuf]) -> Result<Option<Splits>> {
        if !self.has("configs:") {
            return Ok(None);
        }
        let within = |file: &PathBuf| inner.join(file.strip_prefix(folder).unwrap_or(file));
        let places: Vec<_> = files.iter().map(|file| (within(file), file)).collect();
        let mut configs = self.configs(&places).with_context(|| {
            format!(
                "cannot read the header of {}. Mend it, or name the files to read",
                self.path.display()
            )
        })?;
        // Often only one config is downloaded.
        configs.retain(|config| !config.files.is_empty());
        let config = match configs.iter().position(|config| config.is_default) {
            Some(default) => configs.swap_remove(default),
            None if configs.is_empty() => return Ok(None),
            None if configs.iter().all(|it| it.files == configs[0].files) => configs.swap_remove(0),
            None => bail!(
                "{} holds {} configs of a data set, and none is the default. Name one of: {}",
                folder.display(),
                configs.len(),
                choices(&configs, folder)
            ),
        };
        let own = config.paths();
        let named = config.files.into_iter().map(|(split, file)| Some((split?, file)));
        let mut splits = match named.collect() {
            Some(named) => Splits::by_split_names(named),
            None => Splits::by_file_names(&own, true)
                .unwrap_or_else(|| Splits { train: own.clone(), ..Splits::default() }),
        };
        let own: std::collections::HashSet<_> = own.iter().collect();
        splits.other.extend(files.iter().filter(|file| !own.contains(file)).cloned());
        Ok(Some(splits))
    }

    /// `places` has each file's path within the data set, and the one that opens it.
    fn configs(&self, places: &[(PathBuf, &PathBuf)]) -> Result<Vec<Config>> {
        // The empty line stands for the fence, so that errors have the file's line numbers.
        let documents = YamlLoader::load_from_str(&format!("\n{}", self.header))?;
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let config = |entry: &Yaml| {
            let data_dir = entry["data_dir"].as_str().unwrap_or_default();
            let mut files = Vec::new();
            for (split, glob) in data_files(&entry["data_files"]) {
                let whole = format!("{data_dir}/{glob}");
                let parts: Vec<_> = whole.split('/').filter(|it| !["", "."].contains(it)).collect();
                let glob = Pattern::new(&parts.join("/")).with_context(|| format!("`{glob}`"))?;
                let matched = places.iter().filter(|(it, _)| glob.matches_path_with(it, options));
                files.extend(matched.map(|&(_, file)| (split.clone(), file.clone())));
            }
            let name = scalar(&entry["config_name"]).unwrap_or("default".into());
            let is_default = name == "default" || entry["default"].as_bool() == Some(true);
            Ok(Config { name, is_default, files })
        };
        // Old cards list only the configs' names.
        let entries = documents.iter().flat_map(|header| items(&header["configs"]));
        entries.filter(|entry| entry.is_hash()).map(config).collect()
    }
}

impl Config {
    fn paths(&self) -> Vec<PathBuf> {
        self.files.iter().map(|(_, file)| file.clone()).collect()
    }
}

/// Each glob, with its split unless file names are to tell.
fn data_files(value: &Yaml) -> Vec<(Option<String>, &str)> {
    if value.is_badvalue() || value.is_null() {
        return vec![(None, "**")];
    }
    let globs = items(value).iter().flat_map(|item| {
        let split = scalar(&item["split"]).unwrap_or("train".into());
        let globs = items(if item.is_hash() { &item["path"] } else { item });
        globs.iter().filter_map(move |glob| Some((Some(split.clone()), glob.as_str()?)))
    });
    globs.collect()
}

/// One value stands for a list of itself.
fn items(value: &Yaml) -> &[Yaml] {
    value.as_vec().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Names such as `20231101` are numbers to YAML.
fn scalar(value: &Yaml) -> Option<String> {
    match value {
        Yaml::String(text) | Yaml::Real(text) => Some(text.clone()),
        Yaml::Integer(number) => Some(number.to_string()),
        _ => None,
    }
}

/// What to give in place of `folder`, for each config.
fn choices(configs: &[Config], folder: &Path) -> String {
    let choice = |config: &Config| {
        let files = config.paths();
        let own = common_folder(&files);
        let others = configs.iter().filter(|other| other.name != config.name);
        let is_shared = others.flat_map(|it| &it.files).any(|(_, file)| file.starts_with(own));
        match own == folder || is_shared {
            true => format!("the files of {}, such as {}", config.name, files[0].display()),
            false => own.display().to_string(),
        }
    };
    let mut choices: Vec<_> = configs.iter().take(CONFIGS_SHOWN).map(choice).collect();
    choices.extend((configs.len() > CONFIGS_SHOWN).then(|| "…".into()));
    choices.join("; ")
}
