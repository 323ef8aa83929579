//! The calls that prepare one host and move its files. They have a connection of their own, so
//! that no heartbeat waits behind a checkpoint.

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use coord_proto::MAX_MESSAGE_BYTES;
use coord_proto::wire::programs_client::ProgramsClient;
use coord_proto::wire::tree::Kind;
use coord_proto::wire::{
    Listing, Preparation, Prepared, Removal, Tree, TreeEntry, TreeFile, Upload, upload,
};
use coord_transport::{Keys, files, root_cause, tree};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::Channel;
use tonic::{Code, Status};

use crate::cluster::dial::Link;
use crate::hosts::Host;

/// Enough to hide the round trips of many small files.
pub const TRANSFERS_AT_ONCE: usize = 4;
/// With the longest paths, these still fit in one message.
const REMOVALS_AT_ONCE: usize = 1000;

/// A call broke off because its host did, and not because the worker refused it.
#[derive(Debug)]
pub struct Unreachable(String);

impl fmt::Display for Unreachable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Unreachable {}

#[derive(Clone)]
pub struct Remote {
    /// Differs for each time that a worker was held, since it keeps nothing in between.
    pub id: u64,
    pub name: String,
    client: ProgramsClient<Channel>,
    attachment: String,
    link: watch::Receiver<()>,
}

fn explain(status: Status) -> anyhow::Error {
    match status.code() {
        Code::FailedPrecondition => anyhow!(root_cause(&status)),
        Code::Unimplemented => {
            anyhow!("the worker cannot run programs. Install the same release of coord there")
        }
        _ => Unreachable(root_cause(&status)).into(),
    }
}

impl Remote {
    pub fn new(id: u64, host: &Host, link: &Link, keys: &Keys) -> Result<Self> {
        let channel = coord_transport::connect(&host.address(), keys)?;
        Ok(Self {
            id,
            name: host.to_string(),
            client: ProgramsClient::new(channel).max_decoding_message_size(MAX_MESSAGE_BYTES),
            attachment: link.files.attachment.clone(),
            link: link.files.link.clone(),
        })
    }

    async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let mut link = self.link.clone();
        let result = tokio::select! {
            biased;
            _ = link.changed() => Err(Unreachable("the host was lost".into()).into()),
            result = call => result,
        };
        result.with_context(|| self.name.clone())
    }

    fn tree(&self, kind: Kind) -> Tree {
        Tree { attachment: self.attachment.clone(), kind: kind.into() }
    }

    fn file(&self, kind: Kind, entry: &TreeEntry) -> TreeFile {
        TreeFile { tree: Some(self.tree(kind)), entry: Some(entry.clone()) }
    }

    pub async fn prepare(&self, wanted: Preparation) -> Result<Prepared> {
        let wanted = Preparation { attachment: self.attachment.clone(), ..wanted };
        let call = async { self.client.clone().prepare(wanted).await.map_err(explain) };
        Ok(self.call(call).await?.into_inner())
    }

    /// For when no rank is running. Whether the copy of the code was deleted since it was prepared.
    pub async fn has_lost_copy(&self) -> Result<bool> {
        let tree = self.tree(Kind::Code);
        let call = async { self.client.clone().check_copy(tree).await.map_err(explain) };
        Ok(self.call(call).await?.into_inner().was_deleted)
    }

    /// The folder under `root` for files that are this host's alone.
    pub fn folder_in(&self, root: &Path) -> PathBuf {
        root.join(self.name.replace(':', "_"))
    }

    pub async fn remove(&self, kind: Kind, paths: &[String]) -> Result<()> {
        for paths in paths.chunks(REMOVALS_AT_ONCE) {
            let removal = Removal { tree: Some(self.tree(kind)), paths: paths.into() };
            self.call(async { self.client.clone().remove(removal).await.map_err(explain) }).await?;
        }
        Ok(())
    }

    pub async fn list(&self, kind: Kind) -> Result<Listing> {
        let tree = self.tree(kind);
        let call = async { self.client.clone().list(tree).await.map_err(explain) };
        Ok(self.call(call).await?.into_inner())
    }

    /// Stores each local file under its entry.
    pub async fn put(
        &self,
        kind: Kind,
        files: impl Iterator<Item = (impl AsRef<Path>, &TreeEntry)>,
    ) -> Result<()> {
        let put = async |(path, entry)| self.put_one(kind, AsRef::as_ref(&path), entry).await;
        let all = stream::iter(files).map(put).buffer_unordered(TRANSFERS_AT_ONCE);
        self.call(all.try_collect()).await
    }

    async fn put_one(&self, kind: Kind, path: &Path, entry: &TreeEntry) -> Result<()> {
        let (parts, queued) = mpsc::channel(2);
        parts.send(Upload { part: Some(upload::Part::File(self.file(kind, entry))) }).await?;
        let wrap = |chunk| Upload { part: Some(upload::Part::Chunk(chunk)) };
        let sending = async move {
            if entry.link.is_some() { Ok(()) } else { files::send(path, &parts, wrap).await }
        };
        let mut client = self.client.clone();
        let (sent, stored) = tokio::join!(sending, client.put(ReceiverStream::new(queued)));
        sent.and(stored.map(drop).map_err(explain))
    }

    /// Copies a file to its place under `root`, and syncs it.
    pub async fn get(&self, kind: Kind, entry: &TreeEntry, root: &Path) -> Result<()> {
        if let Some(target) = &entry.link {
            return tree::store_link(root, &entry.path, target);
        }
        self.call(async {
            let file = self.file(kind, entry);
            let chunks = self.client.clone().get(file).await.map_err(explain)?.into_inner();
            let copy = tree::store(chunks, root, entry).await?;
            copy.sync_all().await.with_context(|| format!("cannot write in {}", root.display()))
        })
        .await
    }
}
