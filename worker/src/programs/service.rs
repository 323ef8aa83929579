//! The gRPC calls that prepare a host for a user's program, and move its files.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use coord_proto::wire::programs_server::{Programs, ProgramsServer};
use coord_proto::wire::tree::Kind;
use coord_proto::wire::{
    CopyState, Empty, FileChunk, Listing, Preparation, Prepared, Removal, Tree, TreeEntry,
    TreeFile, Upload, upload,
};
use coord_transport::copy_layout;
use coord_transport::tree::{self, Links, MAX_FILES};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;
use tonic::{Request, Response, Streaming};

use super::folders::ProgramFolders;
use super::{numbering, prepare};
use crate::code_copy;
use crate::host::Host;
use crate::replies::{refusal, stream_extents};

/// In the job's folder.
const SHARDS_FOLDER: &str = "shards";

#[derive(Clone)]
pub struct ProgramService {
    host: Arc<Host>,
}

pub fn server(host: Arc<Host>) -> ProgramsServer<ProgramService> {
    ProgramsServer::new(ProgramService { host })
}

impl ProgramService {
    fn folders(&self, attachment: &str) -> Result<Option<Arc<ProgramFolders>>> {
        self.host.attached(attachment, |it| it.program_folders.clone())
    }

    fn root(&self, tree: &Tree) -> Result<PathBuf> {
        let job_folder = || self.host.job_folder(&tree.attachment);
        match (tree.kind(), self.folders(&tree.attachment)?) {
            (Kind::Code | Kind::Outputs, _) => Ok(code_copy::folder(&job_folder()?)),
            (Kind::OutputsBeside, _) => Ok(job_folder()?.join(copy_layout::ROOT)),
            (Kind::Shards, _) => Ok(job_folder()?.join(SHARDS_FOLDER)),
            (Kind::Checkpoints, Some(folders)) => folders.checkpoint_folder(),
            _ => bail!("the job has no such folder"),
        }
    }

    fn listing(&self, tree: &Tree) -> Result<Listing> {
        let folders = self.folders(&tree.attachment)?;
        match (tree.kind(), self.host.job_folder(&tree.attachment), folders) {
            (Kind::Checkpoints, _, Some(folders)) => folders.list_checkpoints(),
            // The state folder has yet to be made again.
            (_, Err(_), Some(folders)) if folders.has_lost_copy() => Ok(Listing::default()),
            (Kind::Outputs, job_folder, _) => code_copy::written(&job_folder?),
            (Kind::OutputsBeside, job_folder, folders) => {
                let job_folder = job_folder?;
                let listing = code_copy::written_beside(&job_folder)?;
                let left_out = listing.left_out.or_else(|| folders?.strays_of_copy(&job_folder));
                Ok(Listing { left_out, ..listing })
            }
            _ => tree::survey(&self.root(tree)?, Links::Keep, MAX_FILES, &|_| false),
        }
    }

    fn prepare_folders(&self, mut wanted: Preparation) -> Result<Prepared> {
        let job_folder = self.host.job_folder(&wanted.attachment)?;
        if let Some(last) = self.folders(&wanted.attachment)? {
            last.redirect(&mut wanted);
        }
        let code = code_copy::folder(&job_folder);
        let prepared = prepare::prepare(wanted.clone(), &code, &job_folder.join(SHARDS_FOLDER))?;
        let folders = ProgramFolders::hold(&wanted, &prepared, &job_folder)?;
        self.host.attached(&wanted.attachment, |it| it.program_folders = Some(folders.into()))?;
        Ok(prepared)
    }

    fn copy_state(&self, attachment: &str) -> Result<CopyState> {
        let Some(folders) = self.folders(attachment)? else { return Ok(CopyState::default()) };
        let _ = self.host.job_folder(attachment).map(|folder| folders.gather_strays(&folder));
        Ok(CopyState { was_deleted: folders.has_lost_copy() })
    }

    async fn root_and_entry(&self, file: TreeFile) -> tonic::Result<(PathBuf, TreeEntry)> {
        let (tree, entry) = file.tree.zip(file.entry).ok_or_else(|| refusal("no file is named"))?;
        Ok((self.off_thread(move |service| service.root(&tree)).await?, entry))
    }

    /// A user's folder may lie on a file server that hangs, and heartbeats must go on.
    async fn off_thread<T: Send + 'static>(
        &self,
        work: impl FnOnce(Self) -> Result<T> + Send + 'static,
    ) -> tonic::Result<T> {
        let service = self.clone();
        tokio::task::spawn_blocking(|| work(service)).await.map_err(refusal)?.map_err(refusal)
    }
}

#[tonic::async_trait]
impl Programs for ProgramService {
    type GetStream = ReceiverStream<tonic::Result<FileChunk>>;

    async fn prepare(&self, request: Request<Preparation>) -> tonic::Result<Response<Prepared>> {
        let wanted = request.into_inner();
        self.host.attached(&wanted.attachment, |_| ()).map_err(refusal)?;
        let gpu_numbers = numbering::numbers_of(&wanted.gpus).await.map_err(refusal)?;
        let prepared = self.off_thread(|service| service.prepare_folders(wanted)).await?;
        Ok(Response::new(Prepared { gpu_numbers, ..prepared }))
    }

    async fn check_copy(&self, request: Request<Tree>) -> tonic::Result<Response<CopyState>> {
        let attachment = request.into_inner().attachment;
        self.off_thread(move |service| service.copy_state(&attachment)).await.map(Response::new)
    }

    async fn list(&self, request: Request<Tree>) -> tonic::Result<Response<Listing>> {
        self.off_thread(move |service| service.listing(request.get_ref())).await.map(Response::new)
    }

    async fn put(&self, request: Request<Streaming<Upload>>) -> tonic::Result<Response<Empty>> {
        let mut parts = request.into_inner();
        let Some(Upload { part: Some(upload::Part::File(file)) }) = parts.message().await? else {
            return Err(refusal("a transfer must begin by naming its file"));
        };
        let attachment = file.tree.as_ref().map_or("", |tree| &tree.attachment);
        let job_folder = self.host.job_folder(attachment).map_err(refusal)?;
        let (root, entry) = self.root_and_entry(file).await?;
        self.host.cache().make_space(entry.size);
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
        let root = self.off_thread(|service| service.root(&tree.unwrap_or_default())).await?;
        self.off_thread(move |_| paths.iter().try_for_each(|it| tree::remove(&root, it))).await?;
        Ok(Response::new(Empty {}))
    }

    async fn get(&self, request: Request<TreeFile>) -> tonic::Result<Response<Self::GetStream>> {
        let (root, entry) = self.root_and_entry(request.into_inner()).await?;
        let path = tree::locate(&root, &entry.path).map_err(refusal)?;
        Ok(Response::new(stream_extents(path, vec![coord_transport::files::WHOLE])))
    }
}
