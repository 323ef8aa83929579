//! The gRPC calls that prepare a host for a user's program, and move its files.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, bail};
use coord_proto::wire::programs_server::Programs;
use coord_proto::wire::tree::Kind;
use coord_proto::wire::{
    Empty, FileChunk, Listing, Preparation, Prepared, Removal, Tree, TreeEntry, TreeFile, Upload,
    upload,
};
use coord_transport::tree;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Streaming};

use super::{descendants, numbering, path_from, prepare};
use crate::job::code_copy;
use crate::service::{Host, refusal, stream_file};

const SHARDS_FOLDER: &str = "shards";

pub struct ProgramService {
    host: Arc<Host>,
    /// The attachment that was last prepared for, and its checkpoint folder.
    checkpoints: Mutex<Option<(String, PathBuf)>>,
}

impl ProgramService {
    pub fn new(host: Arc<Host>) -> Self {
        Self { host, checkpoints: Mutex::default() }
    }

    fn root(&self, tree: &Tree) -> Result<PathBuf> {
        let job_folder = self.host.job_folder(&tree.attachment)?;
        match (tree.kind(), &*self.checkpoints.lock().unwrap()) {
            (Kind::Code | Kind::Outputs, _) => Ok(job_folder.join(code_copy::FOLDER)),
            (Kind::Shards, _) => Ok(job_folder.join(SHARDS_FOLDER)),
            (Kind::Checkpoints, Some((owner, folder))) if *owner == tree.attachment => {
                Ok(folder.clone())
            }
            _ => bail!("the job has no such folder"),
        }
    }

    fn root_and_entry(&self, file: TreeFile) -> Result<(PathBuf, TreeEntry)> {
        let (tree, entry) = file.tree.zip(file.entry).context("no file is named")?;
        Ok((self.root(&tree)?, entry))
    }
}

/// A user's folder may lie on a file server that hangs, and heartbeats must go on.
async fn aside<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> tonic::Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(refusal)?.map_err(refusal)
}

fn listing(root: &Path) -> Result<Listing> {
    let entries = tree::list(root, tree::Links::Keep, &|_| false)?;
    let open = descendants::files_being_written();
    let within = open.iter().filter_map(|path| path.strip_prefix(root).ok()?.to_str());
    let is_listed = |path: &&str| entries.binary_search_by(|it| it.path.as_str().cmp(path)).is_ok();
    let being_written = within.filter(is_listed).map(Into::into).collect();
    Ok(Listing { entries, being_written })
}

#[tonic::async_trait]
impl Programs for ProgramService {
    type GetStream = ReceiverStream<tonic::Result<FileChunk>>;

    async fn prepare(&self, request: Request<Preparation>) -> tonic::Result<Response<Prepared>> {
        let wanted = request.into_inner();
        let job_folder = self.host.job_folder(&wanted.attachment).map_err(refusal)?;
        let owner = wanted.checkpoint_folder.as_ref().map(|_| wanted.attachment.clone());
        let (code, shards) = (job_folder.join(code_copy::FOLDER), job_folder.join(SHARDS_FOLDER));
        let gpu_numbers = numbering::numbers_of(&wanted.gpus).await.map_err(refusal)?;
        let prepared = aside(move || prepare::prepare(wanted, &code, &shards)).await?;
        *self.checkpoints.lock().unwrap() =
            owner.map(|owner| (owner, path_from(&prepared.checkpoint_folder)));
        Ok(Response::new(Prepared { gpu_numbers, ..prepared }))
    }

    async fn list(&self, request: Request<Tree>) -> tonic::Result<Response<Listing>> {
        let tree = request.into_inner();
        if tree.kind() == Kind::Outputs {
            let job_folder = self.host.job_folder(&tree.attachment).map_err(refusal)?;
            let (_, entries) = aside(move || code_copy::sent_and_written(&job_folder)).await?;
            return Ok(Response::new(Listing { entries, being_written: vec![] }));
        }
        let root = self.root(&tree).map_err(refusal)?;
        aside(move || listing(&root)).await.map(Response::new)
    }

    async fn put(&self, request: Request<Streaming<Upload>>) -> tonic::Result<Response<Empty>> {
        let mut parts = request.into_inner();
        let Some(Upload { part: Some(upload::Part::File(file)) }) = parts.message().await? else {
            return Err(refusal("a transfer must begin by naming its file"));
        };
        let attachment = file.tree.as_ref().map_or("", |tree| &tree.attachment);
        let job_folder = self.host.job_folder(attachment).map_err(refusal)?;
        let (root, entry) = self.root_and_entry(file).map_err(refusal)?;
        self.host.cache().make_way(entry.size);
        let chunks = parts.map(|part| match part?.part {
            Some(upload::Part::Chunk(chunk)) => Ok(chunk),
            _ => Err(refusal("a transfer holds one file")),
        });
        let stored = match &entry.link {
            Some(target) => tree::store_link(&root, &entry.path, target),
            None => tree::store(chunks, &root, &entry).await.map(drop),
        };
        stored.map_err(refusal)?;
        code_copy::note_sent(&job_folder, &root.join(&entry.path)).map_err(refusal)?;
        Ok(Response::new(Empty {}))
    }

    async fn remove(&self, request: Request<Removal>) -> tonic::Result<Response<Empty>> {
        let Removal { tree, paths } = request.into_inner();
        let root = self.root(&tree.unwrap_or_default()).map_err(refusal)?;
        aside(move || paths.iter().try_for_each(|path| tree::remove(&root, path))).await?;
        Ok(Response::new(Empty {}))
    }

    async fn get(&self, request: Request<TreeFile>) -> tonic::Result<Response<Self::GetStream>> {
        let (root, entry) = self.root_and_entry(request.into_inner()).map_err(refusal)?;
        Ok(Response::new(stream_file(tree::locate(&root, &entry.path).map_err(refusal)?)))
    }
}
