//! What the gRPC calls and the job share: this host's devices, folders and cache.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};

use anyhow::{Context, Result, bail};
use coord_proto::wire::JobFile;
use coord_transport::files::plain_name;

use crate::cache::BlockCache;
use crate::devices::{Devices, Offer};
use crate::state::StateFolder;

pub struct Host {
    pub state: Arc<StateFolder>,
    cache: Mutex<BlockCache>,
    pub worker_id: String,
    pub offer: Offer,
    pub tasks: Vec<String>,
    /// As last described: the only GPUs that a process may be given.
    devices: Mutex<Devices>,
    /// The secret of the attached coordinator, and its job's id.
    attachment: Mutex<Option<(String, String)>>,
    /// A program's folders. They go with the attachment, so that their disk can be unmounted.
    #[cfg(unix)]
    pub places: Mutex<Option<Arc<crate::programs::Places>>>,
}

impl Host {
    pub fn new(
        offer: Offer,
        tasks: Vec<String>,
        state: Arc<StateFolder>,
        cache: BlockCache,
    ) -> Self {
        Self {
            state,
            cache: Mutex::new(cache),
            worker_id: uuid::Uuid::new_v4().to_string(),
            offer,
            tasks,
            devices: Mutex::default(),
            attachment: Mutex::default(),
            #[cfg(unix)]
            places: Mutex::default(),
        }
    }

    pub fn cache(&self) -> MutexGuard<'_, BlockCache> {
        self.cache.lock().unwrap()
    }

    pub fn set_devices(&self, devices: Devices) {
        *self.devices.lock().unwrap() = devices;
    }

    pub fn check_gpus(&self, uuids: &[String]) -> Result<()> {
        let offered = &self.devices.lock().unwrap().gpus;
        match uuids.iter().find(|&uuid| !offered.iter().any(|gpu| gpu.uuid == *uuid)) {
            Some(foreign) => bail!("{foreign} is not among the GPUs that this worker offers"),
            None => Ok(()),
        }
    }

    /// NVIDIA's libraries, as they were found when the GPUs were last described.
    pub fn gpu_libraries(&self) -> Result<Vec<PathBuf>> {
        self.devices.lock().unwrap().libraries()
    }

    pub fn set_attachment(&self, attachment: Option<(String, String)>) {
        *self.attachment.lock().unwrap() = attachment;
        #[cfg(unix)]
        self.places.lock().unwrap().take();
    }

    /// The id of the job that is attached under this secret.
    pub fn job_id(&self, attachment: &str) -> Result<String> {
        let attached = self.attachment.lock().unwrap().clone();
        let (_, job) = attached
            .filter(|(secret, _)| secret == attachment)
            .context("that job is not attached to this worker")?;
        Ok(job)
    }

    pub fn job_folder(&self, attachment: &str) -> Result<PathBuf> {
        self.state.job(&self.job_id(attachment)?)
    }

    /// The folder and the path of a file.
    pub fn locate(&self, file: &JobFile) -> Result<(PathBuf, PathBuf)> {
        let folder = self.job_folder(&file.attachment)?.join(plain_name(&file.folder)?);
        let path = folder.join(plain_name(&file.name)?);
        Ok((folder, path))
    }
}
