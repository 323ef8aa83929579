//! Buffers in a card's memory.

use anyhow::{Context, Result, ensure};
use coord_compute::{Buffer, Storage};
use coord_nvidia::{Device, Memory, Span};

use crate::gpu::part_of;

pub(crate) struct DeviceStorage(pub Memory);

impl Storage for DeviceStorage {}

/// Where `buffer` lies on `device`.
pub fn locate(buffer: &Buffer, device: &Device) -> Result<Span> {
    let (DeviceStorage(memory), range) = buffer.storage().context("the buffer is not on a GPU")?;
    ensure!(memory.is_on(device), "the buffer is on another GPU");
    part_of(memory.span(), buffer, range)
}
