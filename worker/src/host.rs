//! What the gRPC calls and the job share: this host's devices, folders and cache.

use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, bail};
use coord_proto::wire::JobFile;
use coord_transport::files::plain_name;

use crate::Settings;
use crate::cache::BlockCache;
use crate::devices::{Devices, Offer};
use crate::state::StateFolder;

pub struct Host {
    pub state: Arc<StateFolder>,
    cache: Mutex<BlockCache>,
    pub worker_id: String,
    pub offer: Offer,
    pub tasks: Vec<String>,
    pub is_stream_only: bool,
    /// Raised whenever more of a checkpoint has left this host.
    pub has_sent_more: AtomicBool,
    /// As last described: the only GPUs that a process may be given.
    devices: Mutex<Devices>,
    attachment: Mutex<Option<Attachment>>,
}

/// The hold of one coordinator on the worker.
pub struct Attachment {
    secret: String,
    job: String,
    /// They go with the attachment, so that their disk can be unmounted.
    #[cfg(target_os = "linux")]
    pub program_folders: Option<Arc<crate::programs::ProgramFolders>>,
}

impl Host {
    pub fn new(settings: &Settings, state: Arc<StateFolder>) -> Result<Self> {
        Ok(Self {
            cache: Mutex::new(BlockCache::open(state.clone(), settings.cache_bytes)?),
            state,
            worker_id: uuid::Uuid::new_v4().to_string(),
            offer: settings.offer,
            tasks: settings.tasks.clone(),
            is_stream_only: settings.is_stream_only,
            has_sent_more: AtomicBool::new(false),
            devices: Mutex::default(),
            attachment: Mutex::default(),
        })
    }

    pub fn cache(&self) -> MutexGuard<'_, BlockCache> {
        self.cache.lock().unwrap()
    }

    pub fn set_devices(&self, devices: Devices) {
        *self.devices.lock().unwrap() = devices;
    }

    pub fn nvidia_uuids(&self) -> Vec<String> {
        let gpus = &self.devices.lock().unwrap().gpus;
        gpus.iter().filter(|gpu| gpu.wgpu.is_none()).map(|gpu| gpu.uuid.clone()).collect()
    }

    /// As last described.
    pub fn devices(&self) -> Devices {
        self.devices.lock().unwrap().clone()
    }

    pub fn check_gpus(&self, uuids: &[String]) -> Result<()> {
        let offered = &self.devices.lock().unwrap().gpus;
        match uuids.iter().find(|&uuid| !offered.iter().any(|gpu| gpu.uuid == *uuid)) {
            Some(foreign) => bail!("{foreign} is not among the GPUs that this worker offers"),
            None => Ok(()),
        }
    }

    pub fn attach(&self, secret: String, job: String) {
        *self.attachment.lock().unwrap() = Some(Attachment {
            secret,
            job,
            #[cfg(target_os = "linux")]
            program_folders: None,
        });
    }

    pub fn detach(&self) {
        *self.attachment.lock().unwrap() = None;
    }

    /// Fails unless a job is attached under this secret.
    pub fn attached<T>(&self, secret: &str, visit: impl FnOnce(&mut Attachment) -> T) -> Result<T> {
        let mut attachment = self.attachment.lock().unwrap();
        let attachment = attachment.as_mut().filter(|it| it.secret == secret);
        attachment.map(visit).context("that job is not attached to this worker")
    }

    pub fn job_folder(&self, secret: &str) -> Result<PathBuf> {
        self.state.job(&self.attached(secret, |it| it.job.clone())?)
    }

    /// The folder and the path of a file.
    pub fn locate(&self, file: &JobFile) -> Result<(PathBuf, PathBuf)> {
        let folder = self.job_folder(&file.attachment)?.join(plain_name(&file.folder)?);
        let path = folder.join(plain_name(&file.name)?);
        Ok((folder, path))
    }
}
