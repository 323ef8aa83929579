//! Models on the Hugging Face hub, kept in the cache that its own clients use.

mod client;
mod name;
mod proxy;
mod snapshot;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use coord_checkpoint::{CONFIG_FILE, GENERATION_FILE};
use coord_job::{TOKENIZER_CODE_FILE, TOKENIZER_FILES};
use ureq::http::Method;

use client::{Answer, Client};
pub use name::ModelName;
use proxy::Proxies;
use snapshot::{Snapshot, has_weights, write_with_folders};

/// Those of a tokenizer's files that can stand for it. The others hold its settings.
fn vocabularies() -> impl Iterator<Item = &'static str> {
    TOKENIZER_FILES.into_iter().filter(|name| is_vocabulary(name))
}

fn is_vocabulary(name: &str) -> bool {
    name == "tokenizer.json" || name.starts_with("vocab.") || name.ends_with(".model")
}

/// Is shown a model's `config.json` before its weights are downloaded, and may refuse it.
pub type ConfigCheck<'a> = &'a dyn Fn(&Path) -> Result<()>;

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    Tokenizer,
    /// Its configuration, weights and tokenizer.
    Model(ConfigCheck<'a>),
}

/// Where the hub and its cache are, and how to reach it.
pub struct Hub {
    endpoint: String,
    cache: PathBuf,
    token: Option<String>,
    token_file: PathBuf,
    sends_token: bool,
    is_offline: bool,
    proxies: Proxies,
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
        // As `huggingface_hub` reads it, which takes relative paths and `~` too.
        let caches = path(&["XDG_CACHE_HOME"]).unwrap_or(user.join(".cache"));
        let home = path(&["HF_HOME"]).unwrap_or(caches.join("huggingface"));
        let endpoint = any(&["HF_ENDPOINT"]).unwrap_or("https://huggingface.co".into());
        let is_set = |names: &[&str]| {
            any(names).is_some_and(|it| ["1", "true", "yes", "on"].contains(&&*it.to_lowercase()))
        };
        let bundles = ["SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"];
        let bundles = bundles.iter().filter_map(|name| any(&[name]));
        let seconds = any(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse::<u32>().ok());
        Self {
            endpoint: endpoint.trim_end_matches('/').into(),
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home.join("hub")),
            token: any(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]),
            token_file: path(&["HF_TOKEN_PATH"]).unwrap_or(home.join("token")),
            sends_token: !is_set(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]),
            is_offline: is_set(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            proxies: Proxies::new(|name| any(&[name])),
            certificates: bundles
                .flat_map(|list| std::env::split_paths(&list).collect::<Vec<_>>())
                .collect(),
            patience: Duration::from_secs(seconds.unwrap_or(30).into()),
        }
    }

    /// `name` if it is a path. For a model on the hub, the folder in the cache that holds its
    /// tokenizer and any `config.json`; no weights are downloaded.
    pub fn tokenizer(&self, name: &Path) -> Result<PathBuf> {
        if name.exists() {
            return Ok(name.into());
        }
        let model = ModelName::parse(name).context("there is no such file or folder")?;
        self.fetch(&model, Wanted::Tokenizer)
            .context("no file or folder here has that name, so the hub was tried")
    }

    /// The folder in the cache that holds what is wanted.
    pub(crate) fn fetch(&self, model: &ModelName, wanted: Wanted<'_>) -> Result<PathBuf> {
        let root = self.cache.join(format!("models--{}", model.repository.replace('/', "--")));
        let reference = root.join("refs").join(&model.revision);
        let revision = model.quoted_revision();
        let known = fs::read_to_string(&reference).map_or(revision.clone(), |it| it.trim().into());
        let cached = Some(root.join("snapshots").join(&known)).filter(|path| wanted.is_in(path));
        if self.is_offline {
            return cached.with_context(|| {
                format!("the hub is set to offline, and {} has no whole copy of that model. Unset HF_HUB_OFFLINE", self.cache.display())
            });
        }
        let client = Client::new(self)?;
        let fall_back = |error: anyhow::Error| {
            let Some(cached) = cached.clone() else { return Err(error) };
            tracing::warn!("using the cached {}, because {error:#}", model.repository);
            Ok(cached)
        };
        let commit = match self.commit(&client, model, wanted) {
            Ok(Some(commit)) => commit,
            // A mirror may not say. Nothing then shows that the cached copy is stale.
            Ok(None) if cached.is_some() => known.clone(),
            Ok(None) => revision.clone(),
            Err(error) => return fall_back(error),
        };
        let url = format!("{}/{}", self.endpoint, model.repository);
        let snapshot = Snapshot { client, url, root, commit };
        match wanted.complete(&snapshot) {
            Err(error) if snapshot.commit == known => return fall_back(error),
            completed => completed?,
        }
        if snapshot.commit != known && snapshot.commit != revision {
            write_with_folders(&reference, &snapshot.commit)?;
        }
        Ok(snapshot.folder())
    }

    /// What the revision stands for now, if the hub says.
    fn commit(
        &self,
        client: &Client<'_>,
        model: &ModelName,
        wanted: Wanted<'_>,
    ) -> Result<Option<String>> {
        let ModelName { repository, revision } = model;
        let endpoint = &self.endpoint;
        let url = format!("{endpoint}/{repository}/resolve/{}", model.quoted_revision());
        // A tokenizer may be published without a model.
        let others = vocabularies().filter(|_| matches!(wanted, Wanted::Tokenizer));
        for file in [CONFIG_FILE].into_iter().chain(others) {
            match client.ask(Method::HEAD, &format!("{url}/{file}"))? {
                Answer::File(file) => return Ok(file.commit.filter(|it| name::is_plain(it))),
                Answer::Absent { commit: Some(commit) } if name::is_plain(&commit) => {
                    return Ok(Some(commit));
                }
                Answer::Absent { .. } => {}
                Answer::Forbidden => break,
            }
        }
        bail!(
            "{endpoint} has no model {repository} at {revision} that you may read. Check the name. {}",
            client.token_advice()
        )
    }
}

impl Wanted<'_> {
    fn is_in(self, folder: &Path) -> bool {
        let has = |name: &str| folder.join(name).is_file();
        match self {
            Self::Tokenizer => vocabularies().any(has),
            Self::Model(_) => has(CONFIG_FILE) && has_weights(folder),
        }
    }

    /// What [`Self::is_in`] looks for comes last, so that a folder which has it lacks nothing.
    fn complete(self, snapshot: &Snapshot<'_>) -> Result<()> {
        let folder = snapshot.folder();
        let url = &snapshot.url;
        let has_config = snapshot.fetch(CONFIG_FILE)?;
        let needs_weights = matches!(self, Self::Model(_)) && !self.is_in(&folder);
        if needs_weights && let Self::Model(check) = self {
            ensure!(
                has_config,
                "{url} has no {CONFIG_FILE}, as happens with an adapter or a GGUF file. Name the model that it was made from"
            );
            check(&folder.join(CONFIG_FILE))?;
        }
        let settings = TOKENIZER_FILES
            .into_iter()
            .filter(|&name| !is_vocabulary(name) && name != TOKENIZER_CODE_FILE);
        for name in settings.chain([GENERATION_FILE]).chain(vocabularies()) {
            snapshot.fetch(name)?;
        }
        if needs_weights {
            return snapshot.fetch_weights();
        }
        ensure!(self.is_in(&folder), "{url} has no tokenizer");
        Ok(())
    }
}
