//! Brings a checkpoint, or the first weights, to the hosts whose ranks are to load it.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use futures_util::FutureExt;
use futures_util::future::join_all;

use super::RemoteFiles;

/// Puts the files into `folder` on `host`, and on those of the `others` that need no copy of them.
/// Says of each of the `others` whether it has them. `scratch` is that of the job's folder.
pub async fn send_state(
    files: &[PathBuf],
    folder: &str,
    host: &RemoteFiles,
    others: &[RemoteFiles],
    scratch: &Path,
) -> Result<Vec<bool>> {
    let linking = others.iter().map(|it| it.link_in(files, folder, scratch).map(|it| it.is_ok()));
    let sending = async {
        match host.link_in(files, folder, scratch).await {
            Ok(()) => Ok(()),
            Err(_) => copy(files, folder, host).await,
        }
    };
    Ok(tokio::try_join!(sending, join_all(linking).map(Ok))?.1)
}

async fn copy(files: &[PathBuf], folder: &str, host: &RemoteFiles) -> Result<()> {
    let mut may_download = true;
    for file in files {
        if may_download && file.extension().is_some_and(|it| it == "safetensors") {
            may_download = host.download(file, folder).await.is_ok();
            if may_download {
                continue;
            }
        }
        let sending = host.put_checkpoint_file(file, folder).await;
        sending.with_context(|| format!("it could not be sent {}", file.display()))?;
    }
    Ok(())
}
