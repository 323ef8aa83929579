//! Puts this host's files of a checkpoint into the coordinator's draft.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use coord_checkpoint::TENSOR_FILES;
use coord_os::files::{cannot_read, cannot_write};
use coord_os::sharing;
use coord_proto::wire::{Copied, Extent};
use coord_transport::files::WHOLE;

/// Each such stretch is synced and reported, so that even a slow disk shows progress.
const STRETCH_BYTES: u64 = 64 << 20;

/// The coordinator has made `target`, so that its owner and mode are those of a streamed file.
/// `report` fails once nobody listens.
pub fn copy_out(
    source: &Path,
    extents: &[Extent],
    target: &Path,
    report: &impl Fn(Copied) -> Result<()>,
) -> Result<()> {
    let mut from = File::open(source).with_context(|| cannot_read(source))?;
    let all = [Extent { offset: 0, bytes: from.metadata()?.len() }];
    let extents = if extents == [WHOLE] { &all } else { extents };
    // The coordinator rewrites the small files in place.
    let is_large = TENSOR_FILES.iter().any(|name| source.ends_with(name));
    if is_large && extents == all && sharing::replace_by_link(target, source).is_ok() {
        return report(Copied { bytes: all[0].bytes, is_linked: true });
    }
    let mut to = File::options().write(true).open(target).with_context(|| cannot_write(target))?;
    let mut unsynced = 0;
    for extent in extents {
        from.seek(SeekFrom::Start(extent.offset))?;
        to.seek(SeekFrom::Start(extent.offset))?;
        let mut left = extent.bytes;
        while left > 0 {
            let wanted = left.min(STRETCH_BYTES - unsynced);
            let copied = io::copy(&mut from.by_ref().take(wanted), &mut to)?;
            ensure!(copied == wanted, "{} is cut short", source.display());
            left -= copied;
            unsynced += copied;
            if unsynced == STRETCH_BYTES {
                to.sync_data()?;
                report(Copied { bytes: std::mem::take(&mut unsynced), is_linked: false })?;
            }
        }
    }
    // The coordinator's own sync does not reach this host's cache.
    to.sync_data()?;
    report(Copied { bytes: unsynced, is_linked: false })
}
