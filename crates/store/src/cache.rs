//! Folders on this machine that stand for objects.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use xxhash_rust::xxh3::xxh3_128;

use crate::connect::endpoint;
use crate::{Bucket, Object, Url};

/// The folder in which a job at `url` works. It may not exist.
pub fn own_folder(url: &Url) -> Result<PathBuf> {
    let name = format!("{}-{}", url.bucket, fingerprint(&url.to_string()));
    Ok(user_folder("XDG_STATE_HOME", ".local/state")?.join("jobs").join(name))
}

impl Bucket {
    /// A folder that holds each object under its name, which may have slashes. It serves again for
    /// as long as none of them changes.
    pub fn cached(&self, objects: &[(&str, &Object)]) -> Result<PathBuf> {
        let describe =
            |(name, it): &(&str, &Object)| format!("{name}\n{}\n{}\n", it.url, it.version);
        let cache = user_folder("XDG_CACHE_HOME", ".cache")?.join("objects");
        let folder = cache.join(fingerprint(&objects.iter().map(describe).collect::<String>()));
        if folder.exists() {
            return Ok(folder);
        }
        let unwritable = || format!("cannot write in {}. Set XDG_CACHE_HOME", cache.display());
        fs::create_dir_all(&cache).with_context(unwritable)?;
        let draft = tempfile::tempdir_in(&cache).with_context(unwritable)?;
        for (name, object) in objects {
            let path = draft.path().join(name);
            fs::create_dir_all(path.parent().unwrap_or(&path)).with_context(unwritable)?;
            self.download(object, &path)?;
        }
        // Another process may have got there first.
        let renamed = fs::rename(draft.path(), &folder);
        renamed.or_else(|error| if folder.exists() { Ok(()) } else { Err(error) })?;
        Ok(folder)
    }
}

/// The same name on another server is another thing.
fn fingerprint(text: &str) -> String {
    let server = endpoint();
    format!("{:032x}", xxh3_128(format!("{}\n{text}", server.trim_end_matches('/')).as_bytes()))
}

fn user_folder(variable: &str, usual: &str) -> Result<PathBuf> {
    let named = std::env::var_os(variable).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = named.or_else(|| Some(std::env::home_dir()?.join(usual)));
    Ok(base.with_context(|| format!("there is no home folder. Set {variable}"))?.join("coord"))
}
