//! Where this user's copies of objects and jobs lie. Nobody else may look into either folder.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use coord_os::{files, user};
use xxhash_rust::xxh3::xxh3_128;

use crate::Url;
use crate::settings::Settings;

/// The folder in which a job at `url` works. It may not exist.
pub fn own_folder(url: &Url) -> Result<PathBuf> {
    Ok(own_folders()?.join(format!("{}-{}", url.bucket, fingerprint(&url.to_string())?)))
}

/// The one that holds them all.
pub fn own_folders() -> Result<PathBuf> {
    private_folder(user::state_folder(), "XDG_STATE_HOME", "jobs")
}

pub fn cache_folder() -> Result<PathBuf> {
    private_folder(user::cache_folder(), "XDG_CACHE_HOME", "objects")
}

/// The same name on another server is another thing.
pub fn fingerprint(text: &str) -> Result<String> {
    let settings = Settings::load()?;
    let server = settings.endpoint().unwrap_or_default().trim_end_matches('/');
    Ok(format!("{:032x}", xxh3_128(format!("{server}\n{text}").as_bytes())))
}

fn private_folder(base: Option<PathBuf>, variable: &str, name: &str) -> Result<PathBuf> {
    let base = base.with_context(|| format!("there is no home folder. Set {variable}"))?;
    let folder = base.join("coord").join(name);
    (fs::create_dir_all(&folder).and_then(|()| files::make_private(&folder)))
        .with_context(|| format!("cannot write in {}. Set {variable}", folder.display()))?;
    Ok(folder)
}
