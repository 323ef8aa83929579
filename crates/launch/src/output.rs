//! `--output_dir`: the job's folder, and the bucket that it may stand for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_coordinator::Launch;
use coord_folder::JobFolder;
use coord_mirror::Mirror;

pub struct Output {
    path: PathBuf,
    mirror: Option<Mirror>,
    /// In the job's folder, once the job has finished.
    pub model: Option<PathBuf>,
}

impl Output {
    pub fn at(path: &Path) -> Result<Self> {
        let mirror = Mirror::of(path).context("--output_dir")?;
        Ok(Self { path: path.into(), mirror, model: None })
    }

    pub fn claim(&mut self, is_dry_run: bool) -> Result<JobFolder> {
        let Some(mirror) = &mut self.mirror else { return JobFolder::claim(&self.path) };
        let folder = JobFolder::claim(mirror.folder())?;
        let pulled = match is_dry_run {
            true => mirror.pull_settings(&folder),
            false => mirror.pull(&folder).and_then(|()| mirror.probe()),
        };
        pulled.inspect_err(|_| mirror.abandon()).map(|()| folder)
    }

    /// For a launch that has passed its checks.
    pub async fn begin(&mut self, launch: &Launch) -> Result<()> {
        let Some(mirror) = &mut self.mirror else { return Ok(()) };
        if launch.job.train {
            // The weights and the optimizer's state are a file each.
            mirror.check_takes(
                launch.optimizer_bytes.max(launch.parameters * size_of::<f32>() as u64),
            )?;
        }
        mirror.start(launch.job.train, launch.retention.clone()).await
    }

    /// Completes the bucket, however the launch went, and names the model.
    pub fn end(mut self, launched: Result<()>) -> Result<()> {
        let uploaded = (self.mirror.as_mut())
            .map_or(Ok(()), |mirror| coord_os::runtime::block_on(mirror.finish(launched.is_err())));
        if let (Err(_), Err(also)) = (&launched, &uploaded) {
            tracing::warn!("{also:#}");
        }
        launched.and(uploaded)?;
        let Some(model) = self.model else { return Ok(()) };
        tracing::info!("finished; the model's folder is:");
        let name = self.mirror.map_or(model.display().to_string(), |mirror| mirror.url_of(&model));
        coord_telemetry::output::print(format!("{name}\n"));
        Ok(())
    }
}
