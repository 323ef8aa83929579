//! The calls that prepare a host for a user's program, and move the files of its folders.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use coord_proto::wire::tree::Kind;
use coord_proto::wire::{
    Listing, Preparation, Prepared, Removal, Tree, TreeEntry, TreeFile, Upload, upload::Part,
};
use coord_transport::{root_cause, tree};
use futures_util::{StreamExt, TryStreamExt, stream};
use tonic::{Code, Status};

use super::{RemoteFiles, Unreachable, upload};

/// Enough to hide the round trips of many small files.
pub const TRANSFERS_AT_ONCE: usize = 4;
/// With the longest paths, these still fit in one message.
const REMOVALS_AT_ONCE: usize = 1000;

fn explain(status: Status) -> anyhow::Error {
    match status.code() {
        Code::FailedPrecondition => anyhow!(root_cause(&status)),
        Code::Unimplemented => {
            anyhow!("the worker cannot run programs. Install the same release of coord there")
        }
        _ => Unreachable(root_cause(&status)).into(),
    }
}

impl RemoteFiles {
    /// Its errors name the host.
    async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let lost = || Err(Unreachable("the host was lost".into()).into());
        self.unless_lost(call).await.unwrap_or_else(lost).with_context(|| self.name.clone())
    }

    fn tree(&self, kind: Kind) -> Tree {
        Tree { attachment: self.attachment.clone(), kind: kind.into() }
    }

    fn file(&self, kind: Kind, entry: &TreeEntry) -> TreeFile {
        TreeFile { tree: Some(self.tree(kind)), entry: Some(entry.clone()) }
    }

    pub async fn prepare(&self, wanted: Preparation) -> Result<Prepared> {
        let wanted = Preparation { attachment: self.attachment.clone(), ..wanted };
        let call = async { self.programs.clone().prepare(wanted).await.map_err(explain) };
        Ok(self.call(call).await?.into_inner())
    }

    /// For when no rank is running. Whether the copy of the code was deleted since it was prepared.
    pub async fn has_lost_copy(&self) -> Result<bool> {
        let tree = self.tree(Kind::Code);
        let call = async { self.programs.clone().check_copy(tree).await.map_err(explain) };
        Ok(self.call(call).await?.into_inner().was_deleted)
    }

    /// The folder under `root` for files that are this host's alone.
    pub fn folder_in(&self, root: &Path) -> PathBuf {
        root.join(self.name.replace(':', "_"))
    }

    pub async fn remove(&self, kind: Kind, paths: &[String]) -> Result<()> {
        for paths in paths.chunks(REMOVALS_AT_ONCE) {
            let removal = Removal { tree: Some(self.tree(kind)), paths: paths.into() };
            self.call(async { self.programs.clone().remove(removal).await.map_err(explain) })
                .await?;
        }
        Ok(())
    }

    pub async fn list(&self, kind: Kind) -> Result<Listing> {
        let tree = self.tree(kind);
        let call = async { self.programs.clone().list(tree).await.map_err(explain) };
        Ok(self.call(call).await?.into_inner())
    }

    /// Stores each local file under its entry.
    pub async fn put(
        &self,
        kind: Kind,
        files: impl Iterator<Item = (impl AsRef<Path>, &TreeEntry)>,
    ) -> Result<()> {
        let put =
            |(path, entry)| async move { self.put_one(kind, AsRef::as_ref(&path), entry).await };
        let all = stream::iter(files).map(put).buffer_unordered(TRANSFERS_AT_ONCE);
        self.call(all.try_collect()).await
    }

    async fn put_one(&self, kind: Kind, path: &Path, entry: &TreeEntry) -> Result<()> {
        let heading = Upload { part: Some(Part::File(self.file(kind, entry))) };
        let wrap = |chunk| Upload { part: Some(Part::Chunk(chunk)) };
        let store = |parts| async move { self.programs.clone().put(parts).await.map_err(explain) };
        upload(heading, entry.link.is_none().then_some(path), wrap, store).await
    }

    /// Copies a file to its place under `root`, and syncs it.
    pub async fn get(&self, kind: Kind, entry: &TreeEntry, root: &Path) -> Result<()> {
        if let Some(target) = &entry.link {
            return tree::store_link(root, &entry.path, target);
        }
        self.call(async {
            let file = self.file(kind, entry);
            let chunks = self.programs.clone().get(file).await.map_err(explain)?.into_inner();
            let copy = tree::store(chunks, root, entry).await?;
            copy.sync_all().await.with_context(|| format!("cannot write in {}", root.display()))
        })
        .await
    }
}
