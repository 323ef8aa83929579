//! Models on the Hugging Face hub, kept in the cache that its own clients use.

mod client;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use ureq::http::Method;

use crate::pretrained::WEIGHT_FILES;
use crate::sharded;
use client::{Answer, Client, Download};

const CONFIG_FILE: &str = "config.json";
const TOKENIZER_FILES: [&str; 5] =
    ["tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "merges.txt"];

/// `name` or `owner/name`, perhaps with `@revision`.
pub struct ModelName {
    repository: String,
    revision: String,
}

fn is_plain(part: &str) -> bool {
    part.starts_with(|first: char| first.is_ascii_alphanumeric())
        && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl ModelName {
    pub fn parse(name: &Path) -> Option<Self> {
        let name = name.to_str()?;
        let (repository, revision) = name.split_once('@').unwrap_or((name, "main"));
        (repository.splitn(2, '/').all(is_plain) && is_plain(revision))
            .then(|| Self { repository: repository.into(), revision: revision.into() })
    }
}

/// Where the hub and its cache are, and how to reach it.
pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    token_file: PathBuf,
    is_offline: bool,
    /// Files and folders of the authorities to trust; the system's if there are none.
    certificates: Vec<PathBuf>,
    patience: Duration,
}

impl Hub {
    /// From the environment variables of Hugging Face's clients, which `variable` looks up.
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        let any = |names: &[&str]| {
            names.iter().find_map(|name| variable(name).filter(|value| !value.is_empty()))
        };
        let user = std::env::home_dir().unwrap_or_default();
        let path = |names: &[&str]| {
            any(names).map(|path| {
                path.strip_prefix("~/").map_or(path.clone().into(), |rest| user.join(rest))
            })
        };
        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or(user.join(".cache"));
        let home = path(&["HF_HOME"]).unwrap_or(caches.join("huggingface"));
        let endpoint = any(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
        let offline = any(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]).unwrap_or_default();
        let bundles = ["SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];
        let bundles = bundles.iter().filter_map(|name| any(&[name]));
        let seconds = any(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse::<u32>().ok());
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home.join("hub")),
            token: any(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]),
            token_file: path(&["HF_TOKEN_PATH"]).unwrap_or(home.join("token")),
            is_offline: ["1", "true", "yes", "on"].contains(&offline.to_lowercase().as_str()),
            certificates: bundles
                .flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>())
                .collect(),
            patience: Duration::from_secs(seconds.unwrap_or(30).into()),
        }
    }

    /// The folder in the cache that holds the model's configuration, weights and tokenizer.
    pub(crate) fn fetch(&self, model: &ModelName) -> Result<PathBuf> {
        let root = self.cache.join(format!("models--{}", model.repository.replace('/', "--")));
        let reference = root.join("refs").join(&model.revision);
        let known = fs::read_to_string(&reference).unwrap_or(model.revision.clone());
        let cached = Some(root.join("snapshots").join(known.trim())).filter(|path| is_whole(path));
        if self.is_offline {
            return cached.with_context(|| {
                format!("the hub is set to offline, and {} has no whole copy of that model. Unset HF_HUB_OFFLINE", self.cache.display())
            });
        }
        let client = Client::new(self)?;
        let commit = match (self.commit(&client, model), cached) {
            (Ok(Some(commit)), _) => commit,
            // A mirror may not say. Nothing then shows that the cached copy is stale.
            (Ok(None), Some(_)) => known.trim().into(),
            (Ok(None), None) => model.revision.clone(),
            (Err(error), None) => return Err(error),
            (Err(error), Some(cached)) => {
                tracing::warn!("using the cached {}, because {error:#}", model.repository);
                return Ok(cached);
            }
        };
        let snapshot = Snapshot {
            url: format!("{}/{}/resolve/{commit}", self.endpoint, model.repository),
            folder: root.join("snapshots").join(&commit),
            absent: root.join(".no_exist").join(&commit),
            blobs: root.join("blobs"),
            client,
        };
        snapshot.complete()?;
        if commit != known && commit != model.revision {
            write_with_folders(&reference, &commit)?;
        }
        Ok(snapshot.folder)
    }

    /// What the revision stands for now, if the hub says.
    fn commit(&self, client: &Client, model: &ModelName) -> Result<Option<String>> {
        let ModelName { repository, revision } = model;
        let endpoint = &self.endpoint;
        match client.ask(
            Method::HEAD,
            &format!("{endpoint}/{repository}/resolve/{revision}/{CONFIG_FILE}"),
        )? {
            Answer::File(file) => Ok(file.commit.filter(|commit| is_plain(commit))),
            Answer::Absent | Answer::Forbidden => bail!(
                "{endpoint} has no model {repository} at {revision} that you may read. Check the name; a private or gated one needs HF_TOKEN"
            ),
        }
    }
}

fn is_whole(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let has_parts = |index: &str| {
        sharded::file_names(&folder.join(index))
            .is_ok_and(|names| names.iter().all(|name| has(name)))
    };
    let weights = WEIGHT_FILES.into_iter().find(|name| has(name));
    has(CONFIG_FILE) && weights.is_some_and(|name| !name.ends_with(".json") || has_parts(name))
}

fn write_with_folders(path: &Path, text: &str) -> Result<()> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, text)).with_context(|| unwritable(path))
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}. Set HF_HUB_CACHE to a folder with room", path.display())
}

/// The files of one commit.
struct Snapshot {
    client: Client,
    url: String,
    folder: PathBuf,
    /// An empty file here stands for each one that the commit is known to lack.
    absent: PathBuf,
    /// The large files of every commit, named by their hashes.
    blobs: PathBuf,
}

impl Snapshot {
    /// The weights come last, so that a folder with weights lacks nothing.
    fn complete(&self) -> Result<()> {
        for name in [CONFIG_FILE].iter().chain(&TOKENIZER_FILES) {
            self.fetch(name)?;
        }
        if is_whole(&self.folder) {
            return Ok(());
        }
        for name in WEIGHT_FILES {
            if !self.fetch(name)? {
                continue;
            }
            if name.ends_with(".json") {
                for part in sharded::file_names(&self.folder.join(name))? {
                    ensure!(self.fetch(&part)?, "{} lacks {part}, which its index lists", self.url);
                }
            }
            break;
        }
        Ok(())
    }

    /// Most commits leave the weights as they were, and those are not downloaded again.
    fn keep(&self, file: Download, path: &Path) -> Result<()> {
        let Some(blob) = file.sha256.as_ref().map(|hash| self.blobs.join(hash)) else {
            return file.save(path);
        };
        if fs::hard_link(&blob, path).is_err() {
            file.save(path)?;
            let _ = fs::create_dir_all(&self.blobs).and_then(|()| fs::hard_link(path, blob));
        }
        Ok(())
    }

    /// False if there is no such file.
    fn fetch(&self, name: &str) -> Result<bool> {
        let (path, url) = (self.folder.join(name), format!("{}/{name}", self.url));
        if path.is_file() || self.absent.join(name).exists() {
            return Ok(path.is_file());
        }
        match self.client.ask(Method::GET, &url)? {
            Answer::File(file) => {
                fs::create_dir_all(&self.folder).with_context(|| unwritable(&self.folder))?;
                self.keep(*file, &path)
                    .with_context(|| format!("cannot download {url}. Try again"))?;
                Ok(true)
            }
            Answer::Absent => {
                // A cache that may only be read still serves.
                let _ = write_with_folders(&self.absent.join(name), "");
                Ok(false)
            }
            Answer::Forbidden => bail!("you may not read {url}. A gated model needs HF_TOKEN"),
        }
    }
}
