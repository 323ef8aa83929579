//! The files of one commit, in the cache.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use ureq::http::Method;

use super::client::{Answer, Client, Download};
use crate::folder::WEIGHT_FILES;
use crate::sharded;

pub struct Snapshot<'a> {
    pub client: Client<'a>,
    /// The model's address on the hub.
    pub url: String,
    /// The model's folder in the cache.
    pub root: PathBuf,
    pub commit: String,
}

impl Snapshot<'_> {
    pub fn folder(&self) -> PathBuf {
        self.root.join("snapshots").join(&self.commit)
    }

    pub fn fetch_weights(&self) -> Result<()> {
        for name in WEIGHT_FILES {
            if !self.fetch(name)? {
                continue;
            }
            if name.ends_with(".json") {
                for part in sharded::file_names(&self.folder().join(name))? {
                    ensure!(self.fetch(&part)?, "{} lacks {part}, which its index lists", self.url);
                }
            }
            return Ok(());
        }
        bail!("{} has no safetensors or PyTorch weights", self.url)
    }

    /// False if there is no such file.
    pub fn fetch(&self, name: &str) -> Result<bool> {
        let folder = self.folder();
        let url = format!("{}/resolve/{}/{name}", self.url, self.commit);
        if folder.join(name).is_file() {
            return Ok(true);
        }
        // Hugging Face's clients read this mark as "the commit has no such file". We ask
        // regardless, because any client of the cache may have put it there in error.
        let mark = self.root.join(".no_exist").join(&self.commit).join(name);
        match self.client.ask(Method::GET, &url)? {
            Answer::File(file) => {
                fs::create_dir_all(&folder).with_context(|| unwritable(&folder))?;
                self.keep(*file, &folder.join(name))
                    .with_context(|| format!("cannot download {url}. Try again"))?;
                let _ = fs::remove_file(mark);
                Ok(true)
            }
            Answer::Absent { commit } => {
                if commit.as_ref() == Some(&self.commit) {
                    // A cache that may only be read still serves.
                    let _ = write_with_folders(&mark, "");
                }
                Ok(false)
            }
            Answer::Forbidden => bail!("you may not read {url}. {}", self.client.token_advice()),
        }
    }

    /// Most commits leave the weights as they were, and those are not downloaded again.
    fn keep(&self, file: Download, path: &Path) -> Result<()> {
        let blobs = self.root.join("blobs");
        let Some(blob) = file.sha256.as_ref().map(|hash| blobs.join(hash)) else {
            return file.save(path);
        };
        if path.is_symlink() && !path.exists() {
            fs::remove_file(path)?;
        }
        // A blob may itself be a relative link, which would dangle from another folder.
        if fs::canonicalize(&blob).and_then(|target| fs::hard_link(target, path)).is_err() {
            file.save(path)?;
            let _ = fs::create_dir_all(&blobs).and_then(|()| fs::hard_link(path, blob));
        }
        Ok(())
    }
}

pub fn has_weights(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let has_parts = |index: &str| {
        sharded::file_names(&folder.join(index))
            .is_ok_and(|names| names.iter().all(|name| has(name)))
    };
    let weights = WEIGHT_FILES.into_iter().find(|name| has(name));
    weights.is_some_and(|name| !name.ends_with(".json") || has_parts(name))
}

pub fn write_with_folders(path: &Path, text: &str) -> Result<()> {
    let made = path.parent().map_or(Ok(()), fs::create_dir_all);
    made.and_then(|()| fs::write(path, text)).with_context(|| unwritable(path))
}

fn unwritable(path: &Path) -> String {
    format!("cannot write {}. Set HF_HUB_CACHE to a folder with room", path.display())
}
