//! Reads blocks of shards, and stretches of weights, from where the coordinator says that they lie.

use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_proto::MAX_MESSAGE_BYTES;
use coord_proto::wire::read_block::Shard;
use coord_proto::wire::{Download, Extent, ReadBlock};
use coord_records::{BlockPlace, Disk, Storage};
use coord_store::read_presigned;
use coord_transport::grant;

/// The path needs no grant, since nothing is taken from it but the records that were asked for.
pub fn block(request: ReadBlock) -> Result<Vec<u8>> {
    let ReadBlock { extent, records, checksum, shard, .. } = request;
    let Extent { offset, bytes } = extent.unwrap_or_default();
    BlockPlace { offset, bytes, records, checksum }.read(|part| {
        match shard.context("no shard is named")? {
            Shard::Url(url) => read_presigned(&url, part),
            Shard::Path(path) => {
                let path = grant::from_wire(&path);
                // Merely opening a device or a pipe may do something.
                ensure!(path.is_file(), "the shard is not on this host");
                Disk.read(&path, part)
            }
        }
    })
}

/// Into the file at `path`, which the coordinator has made.
pub fn stretch(request: &Download, path: &Path) -> Result<u64> {
    let Extent { offset, bytes } = request.extent.unwrap_or_default();
    ensure!(bytes <= MAX_MESSAGE_BYTES as u64, "the stretch is too long");
    ensure!(path.symlink_metadata()?.is_file(), "the file is a link");
    // It is opened first, so that a late answer cannot reach a file that has taken its place.
    let mut file = File::options().write(true).open(path)?;
    let data = read_presigned(&request.url, offset..offset.saturating_add(bytes))?;
    ensure!(crc32c::crc32c(&data) == request.crc32c, "the bucket has other weights");
    file.seek(SeekFrom::Start(offset))?;
    file.write_all(&data)?;
    Ok(bytes)
}
