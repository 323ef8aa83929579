//! Has a worker fetch weights from the bucket that the coordinator has them from. Each stretch gets
//! a fresh URL, and is held to the checksum of the coordinator's copy.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use coord_os::files::FileExt;
use coord_proto::wire::file_chunk::Part;
use coord_proto::wire::{Download, Extent, FileChunk, JobFile};
use coord_store::{Bucket, Url};
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};

use super::{RemoteFiles, call_failed};

const STRETCH_BYTES: u64 = 8 << 20;
/// One connection to S3 carries about a tenth of 10 Gbit/s.
const STRETCHES_AT_ONCE: usize = 12;
/// For one stretch. The worker gives up much sooner on a bucket that is silent.
const PATIENCE: Duration = Duration::from_secs(120);

impl RemoteFiles {
    /// A URL is a secret, which must not be shown to whatever listens on another host's loopback.
    pub(super) fn fit_to_send(&self, url: String) -> Result<String> {
        let is_fit = self.is_on_this_machine || !coord_store::is_on_loopback(&url);
        ensure!(is_fit, "only this machine reaches the bucket");
        Ok(url)
    }

    /// Gives one of the job's folders on the worker the same file as `path`.
    pub(super) async fn download(&self, path: &Path, folder: &str) -> Result<()> {
        let origin = &coord_store::origin_of(path).context("no bucket has it")?;
        let name = path.file_name().and_then(|name| name.to_str()).context("a file has no name")?;
        let (file, length) = (&self.job_file(folder, name), path.metadata()?.len());
        let fetch = |offset: u64| {
            let extent = Extent { offset, bytes: STRETCH_BYTES.min(length - offset) };
            self.download_stretch(path, origin, file, extent)
        };
        let transfer = async {
            let empty = [Part::File(file.clone()), Part::Checksum(0)];
            let empty = stream::iter(empty.map(|part| FileChunk { part: Some(part) }));
            self.worker.clone().put_file(empty).await.map_err(call_failed)?;
            // The first shows whether the worker reaches the bucket. After it, a failure may pass.
            fetch(0).await?;
            let fetch_twice = |offset| fetch(offset).or_else(move |_| fetch(offset));
            let rest = stream::iter((STRETCH_BYTES..length).step_by(STRETCH_BYTES as usize));
            rest.map(fetch_twice).buffer_unordered(STRETCHES_AT_ONCE).try_collect().await
        };
        self.unless_lost(transfer).await.context("its host was lost")?
    }

    async fn download_stretch(
        &self,
        path: &Path,
        origin: &(Bucket, Url),
        file: &JobFile,
        extent: Extent,
    ) -> Result<()> {
        let (path, (bucket, object)) = (path.to_owned(), origin.clone());
        let prepare = move || {
            let mut own = vec![0; extent.bytes as usize];
            File::open(path)?.read_exact_at(&mut own, extent.offset)?;
            anyhow::Ok((crc32c::crc32c(&own), bucket.presign(&object)?))
        };
        let (crc32c, url) = tokio::task::spawn_blocking(prepare).await??;
        let url = self.fit_to_send(url)?;
        let request = Download { file: Some(file.clone()), extent: Some(extent), url, crc32c };
        let mut transfers = self.transfers.clone();
        tokio::time::timeout(PATIENCE, transfers.download(request))
            .await?
            .map(drop)
            .map_err(call_failed)
    }
}
