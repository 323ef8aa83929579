//! A job whose `--output_dir` is in S3. It works in a folder of this machine, which is filled from
//! the bucket at the start, copied to it in the background, and removed once the bucket has it all.
//! So an outage of the bucket never holds up training or a checkpoint.

mod contents;
mod owner;
mod pull;
mod push;
#[cfg(test)]
mod tests;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use coord_store::{Bucket, Url};

use crate::folder::{JOB_FILE, JobFolder};
use contents::Contents;
use owner::Owner;
use push::{Pusher, Uploads};

pub struct Mirror {
    place: Place,
    /// Whether the folder held no job before this launch.
    was_empty: bool,
    uploads: Option<Uploads>,
}

#[derive(Clone)]
struct Place {
    bucket: Bucket,
    url: Url,
    folder: PathBuf,
}

impl Mirror {
    /// `None` if `output_dir` is a path.
    pub fn of(output_dir: &Path) -> Result<Option<Self>> {
        let Some(url) = Url::parse(output_dir)? else { return Ok(None) };
        let (bucket, folder) = (Bucket::of(&url)?, coord_store::own_folder(&url)?);
        Ok(Some(Self::at(Place { bucket, url, folder })))
    }

    fn at(place: Place) -> Self {
        Self { was_empty: !place.folder.join(JOB_FILE).exists(), place, uploads: None }
    }

    pub fn folder(&self) -> &Path {
        &self.place.folder
    }

    /// Where the bucket has a file of the folder.
    pub fn url_of(&self, path: &Path) -> String {
        format!("{}/{}", self.place.url, path.strip_prefix(self.folder()).unwrap_or(path).display())
    }

    /// Brings the folder up to the bucket's newest whole checkpoint.
    pub fn pull(&self, folder: &JobFolder) -> Result<()> {
        self.place.pull(folder, true)
    }

    /// Brings only what says which job it is.
    pub fn pull_identity(&self, folder: &JobFolder) -> Result<()> {
        self.place.pull(folder, false)
    }

    /// From now on the bucket follows the folder, and keeps `kept` checkpoints or all.
    pub fn start(&mut self, trains: bool, kept: Option<usize>) -> Result<()> {
        let (url, owner) = (&self.place.url, Owner::new());
        if let Some(other) = Owner::read(&self.place)?.filter(|other| !other.is_on_this_machine()) {
            let machine = other.machine;
            ensure!(
                trains,
                "the job in {url} is running on {machine}, or died there. Evaluate it with --init_checkpoint {url} and another --output_dir"
            );
            tracing::warn!("taking {url} over from a launch on {machine} that has not ended");
        }
        let pusher = Pusher::new(self.place.clone(), owner, kept)?;
        tracing::info!("the job works in {}, and is copied to {url}", self.folder().display());
        self.uploads = Some(pusher.in_background()?);
        Ok(())
    }

    /// Uploads the rest. The folder then goes, unless the job has failed and may need what is left.
    pub async fn finish(&mut self, has_failed: bool) -> Result<()> {
        let Some(uploads) = self.uploads.take() else {
            self.abandon();
            return Ok(());
        };
        let uploaded = tokio::select! {
            uploaded = uploads.finish() => uploaded,
            _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
        };
        let Place { url, folder, .. } = &self.place;
        uploaded.with_context(|| {
            let folder = folder.display();
            format!(
                "the job is whole in {folder}, but not yet in {url}; the same command uploads it"
            )
        })?;
        if !has_failed {
            let _ = fs::remove_dir_all(folder);
        }
        Ok(())
    }

    /// For a launch that holds the folder and never started. It removes a folder of its own making.
    pub fn abandon(&self) {
        if self.was_empty {
            let _ = fs::remove_dir_all(self.folder());
        }
    }
}

/// A folder in which the job with this `--output_dir` can be looked at: its own, or a copy of the
/// status and logs that its bucket has.
pub fn folder_to_read(output_dir: &Path) -> Result<PathBuf> {
    let Some(url) = Url::parse(output_dir)? else { return Ok(output_dir.into()) };
    let folder = coord_store::own_folder(&url)?;
    if folder.exists() {
        return Ok(folder);
    }
    let place = Place { bucket: Bucket::of(&url)?, url, folder };
    let (contents, url) = (Contents::list(&place)?, &place.url);
    if let Some(Owner { machine, .. }) = Owner::read(&place)? {
        bail!(
            "the job in {url} is running on {machine}, or died there. Run this there, as its user"
        );
    }
    ensure!(contents.get(JOB_FILE).is_some(), "{url} holds no job. Name its --output_dir");
    place.bucket.cached(&contents.records().collect::<Vec<_>>())
}

/// The folder of the newest whole checkpoint, if `url` is a job's.
pub fn newest_checkpoint(bucket: &Bucket, url: &Url) -> Result<Option<Url>> {
    let place = Place { bucket: bucket.clone(), url: url.clone(), folder: PathBuf::new() };
    let newest = Contents::list(&place)?.whole_steps().pop();
    newest.map(|step| url.join(&coord_job::checkpoint_folder(step))).transpose()
}
