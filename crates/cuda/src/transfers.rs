//! Copies between a card and the host, for ranks that meet without NCCL.

use std::sync::Arc;

use anyhow::Result;
use coord_compute::{Buffer, Transfers};
use coord_nvidia::{Staging, Stream};

use crate::storage::locate;

/// They go on the backend's own stream, and so follow its work.
pub(crate) struct StreamTransfers {
    stream: Arc<Stream>,
    staging: Staging,
}

impl StreamTransfers {
    pub fn new(stream: Arc<Stream>) -> Result<Self> {
        Ok(Self { staging: Staging::new(stream.clone())?, stream })
    }
}

impl Transfers for StreamTransfers {
    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()> {
        self.staging.upload(from, locate(to, self.stream.device())?)
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        self.staging.download(&mut [(locate(from, self.stream.device())?, to)])
    }
}
