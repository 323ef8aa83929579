//! A job whose `--output_dir` is in S3. It works in a folder of this machine, which is filled from
//! the bucket at the start, copied to it in the background, and removed once the bucket has it all.
//! So an outage of the bucket never holds up training or a checkpoint.

mod contents;
mod folders;
mod leftovers;
mod owner;
mod pull;
mod push;
#[cfg(test)]
mod tests;
mod uploads;

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail, ensure};
use coord_folder::checkpoints::steps_in;
use coord_folder::status::current_launch;
use coord_folder::{JOB_FILE, JobFolder, Retention, STATUS_FILE};
use coord_store::{Bucket, Url};

use contents::{Contents, Version};
pub use leftovers::remove_abandoned;
use owner::{Owner, TakenOver};
use push::Pusher;
use uploads::Uploads;

pub struct Mirror {
    place: Place,
    /// Whether the folder held no job before this launch.
    was_empty: bool,
    pulled: Version,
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
        let place =
            Place { bucket: Bucket::of(&url)?, folder: coord_store::own_folder(&url)?, url };
        remove_abandoned(&place.folder);
        place.bucket.note_copy(&place.url, &place.folder);
        Ok(Some(Self::at(place)))
    }

    fn at(place: Place) -> Self {
        Self { place, was_empty: false, pulled: (None, None), uploads: None }
    }

    pub fn folder(&self) -> &Path {
        &self.place.folder
    }

    /// Where the bucket has a file of the folder.
    pub fn url_of(&self, path: &Path) -> String {
        format!("{}/{}", self.place.url, path.strip_prefix(self.folder()).unwrap_or(path).display())
    }

    /// Brings the folder up to the bucket's newest whole checkpoint.
    pub fn pull(&mut self, folder: &JobFolder) -> Result<()> {
        self.look().and_then(|contents| self.place.pull(&contents, folder))
    }

    /// Tries the calls that uploads will need, and finds out which to do without.
    pub fn probe(&mut self) -> Result<()> {
        let Place { bucket, url, .. } = &mut self.place;
        if !bucket.probe(url)? {
            tracing::warn!("deleting is not allowed in {url}, so every checkpoint stays there");
        }
        Ok(())
    }

    pub fn check_takes(&self, file_bytes: u64) -> Result<()> {
        self.place.bucket.check_takes(&self.place.url, file_bytes)
    }

    /// Brings only what says which job it is.
    pub fn pull_settings(&mut self, folder: &JobFolder) -> Result<()> {
        self.look().and_then(|contents| self.place.pull_settings(&contents, folder))
    }

    fn look(&mut self) -> Result<Contents> {
        self.was_empty = !self.folder().join(JOB_FILE).exists();
        Contents::list(&self.place).inspect(|contents| self.pulled = contents.version())
    }

    /// From now on the bucket follows the folder, and keeps the checkpoints that `retention` asks for.
    pub async fn start(&mut self, trains: bool, retention: Retention) -> Result<()> {
        let place = self.place.clone();
        let pulled = self.pulled.clone();
        let take_over = move || {
            place.check_may_take_over(&pulled, trains)?;
            Pusher::new(place, Owner::new(), retention)
        };
        self.uploads = Some(Uploads::start(tokio::task::spawn_blocking(take_over).await??)?);
        let Place { url, folder, .. } = &self.place;
        tracing::info!("the job works in {}, and is copied to {url}", folder.display());
        Ok(())
    }

    /// Uploads the rest. The folder then goes, but a job that has failed keeps what the bucket lacks.
    pub async fn finish(&mut self, has_failed: bool) -> Result<()> {
        let Some(uploads) = self.uploads.take() else {
            self.abandon();
            return Ok(());
        };
        let Place { url, folder, .. } = &self.place;
        tracing::info!("uploading the rest to {url}; Ctrl-C leaves that to the next launch");
        let uploaded = tokio::select! {
            uploaded = uploads.finish() => uploaded,
            _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
        };
        uploaded.map_err(|error| {
            let folder = folder.display();
            let outcome = match error.is::<TakenOver>() {
                true => format!("this launch's work stays in {folder}"),
                false => format!("the job is whole in {folder}, but not yet in {url}; the same command uploads it"),
            };
            error.context(outcome)
        })?;
        if has_failed {
            leftovers::remove_uploaded(folder)
        } else {
            leftovers::remove(folder)
        }
        Ok(())
    }

    /// For a launch that holds the folder and never started. It removes a folder of its own making.
    pub fn abandon(&self) {
        if self.was_empty {
            leftovers::remove(self.folder());
        }
    }
}

impl Place {
    /// Hours may lie between a launch's first look at the bucket and its first step.
    fn check_may_take_over(&self, pulled: &Version, trains: bool) -> Result<()> {
        let url = &self.url;
        ensure!(
            Contents::list(self)?.version() == *pulled,
            "another launch has written to {url} since this one began. Stop that one and launch again, or choose another --output_dir"
        );
        if let Some(other) = Owner::read(self)?.filter(|other| !other.is_on_this_machine()) {
            let machine = other.machine;
            ensure!(
                trains,
                "the job in {url} is running on {machine}, or died there. Evaluate it with --init_checkpoint {url} and another --output_dir"
            );
            tracing::warn!("taking {url} over from a launch on {machine} that has not ended");
        }
        Ok(())
    }
}

/// A folder in which the job with this `--output_dir` can be looked at: its own, or a copy of the
/// status and logs that its bucket has.
pub fn folder_to_read(output_dir: &Path) -> Result<PathBuf> {
    let Some(url) = Url::parse(output_dir)? else { return Ok(output_dir.into()) };
    let folder = coord_store::own_folder(&url)?;
    if current_launch(&folder).is_some() {
        return Ok(folder);
    }
    let listed = Bucket::of(&url).and_then(|bucket| {
        let place = Place { bucket, url, folder: folder.clone() };
        Ok((Contents::list(&place)?, place))
    });
    // A launch that failed left its folder, which is the last word unless another has gone on since.
    let is_ahead = |own| listed.as_ref().is_ok_and(|(contents, _)| contents.version().1 > own);
    if steps_in(&folder).is_ok_and(|mut own| !is_ahead(own.pop())) {
        return Ok(folder);
    }
    let (contents, place) = listed?;
    let url = &place.url;
    if let Some(Owner { machine, .. }) = Owner::read(&place)? {
        bail!(
            "the job in {url} is running on {machine}, or died there. Run this there, as its user"
        );
    }
    ensure!(contents.get(JOB_FILE).is_some(), "{url} holds no job. Name its --output_dir");
    place.bucket.cached(&contents.records().collect::<Vec<_>>())
}

/// If `url` is a job's, the folder of its newest whole checkpoint from before it diverged.
pub fn newest_checkpoint(bucket: &Bucket, url: &Url) -> Result<Option<Url>> {
    let place = Place { bucket: bucket.clone(), url: url.clone(), folder: PathBuf::new() };
    let contents = Contents::list(&place)?;
    let status = contents.get(STATUS_FILE).map(|it| bucket.get(&it.url)).transpose()?.flatten();
    let last_sound = status.and_then(|it| coord_checkpoint::last_sound_step(&it));
    let last = last_sound.unwrap_or(u64::MAX);
    let newest = contents.whole_steps().into_iter().rfind(|&step| step <= last);
    ensure!(
        newest.is_some() || last_sound.is_none(),
        "that job has diverged, and has no checkpoint from before that"
    );
    newest.map(|step| url.join(&coord_job::checkpoint_folder(step))).transpose()
}
