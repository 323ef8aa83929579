//! Files as streams of chunks that end in a checksum.

use std::io::SeekFrom;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use coord_os::files::{cannot_read, cannot_write};
use coord_proto::wire::file_chunk::Part;
use coord_proto::wire::{Extent, FileChunk};
use tokio::fs::File;
use tokio::io::{AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_stream::{Stream, StreamExt};

use crate::root_cause;

const CHUNK_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 128;
/// All of a file, whatever its size.
pub const WHOLE: Extent = Extent { offset: 0, bytes: u64::MAX };

/// Checks a name that came over the wire, so that it can only name an entry of the folder it is in.
pub fn plain_name(name: &str) -> Result<&str> {
    let plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len())
            && !name.starts_with('.')
            && name.bytes().all(plain),
        "{name:?} is not a plain file name"
    );
    Ok(name)
}

/// Sends the file's data and then its checksum. It ends early, without error, if the receiver
/// goes away: the receiving side has the reason.
pub async fn send<T>(
    path: &Path,
    chunks: &mpsc::Sender<T>,
    wrap: fn(FileChunk) -> T,
) -> Result<()> {
    send_extents(path, &[WHOLE], chunks, wrap).await
}

/// Likewise for these extents, one after the other.
pub async fn send_extents<T>(
    path: &Path,
    extents: &[Extent],
    chunks: &mpsc::Sender<T>,
    wrap: fn(FileChunk) -> T,
) -> Result<()> {
    let unreadable = || cannot_read(path);
    let send = |part| chunks.send(wrap(FileChunk { part: Some(part) }));
    let mut file = File::open(path).await.with_context(unreadable)?;
    let mut checksum = 0;
    for extent in extents {
        file.seek(SeekFrom::Start(extent.offset)).await.with_context(unreadable)?;
        let mut left = extent.bytes;
        while left > 0 {
            let wanted = left.min(CHUNK_BYTES);
            let mut data = Vec::with_capacity(wanted as usize);
            (&mut file).take(wanted).read_to_end(&mut data).await.with_context(unreadable)?;
            if data.is_empty() {
                ensure!(*extent == WHOLE, "{}: it is cut short", unreadable());
                break;
            }
            left -= data.len() as u64;
            checksum = crc32c::crc32c_append(checksum, &data);
            if send(Part::Data(data)).await.is_err() {
                return Ok(());
            }
        }
    }
    let _ = send(Part::Checksum(checksum)).await;
    Ok(())
}

/// Writes what [`send`] sent. The file is whole only if this succeeds; it is not yet synced.
pub async fn receive(
    chunks: impl Stream<Item = tonic::Result<FileChunk>> + Unpin,
    path: &Path,
) -> Result<File> {
    let file = File::create(path).await.with_context(|| cannot_write(path))?;
    receive_extents(chunks, file, path, &[WHOLE]).await
}

/// Likewise for [`send_extents`], into the `file` at `path`, whose other bytes stay as they are.
pub async fn receive_extents(
    mut chunks: impl Stream<Item = tonic::Result<FileChunk>> + Unpin,
    mut file: File,
    path: &Path,
    extents: &[Extent],
) -> Result<File> {
    let unwritable = || cannot_write(path);
    let damaged = || format!("{} was damaged on the way", path.display());
    let mut later = extents.iter().filter(|extent| extent.bytes > 0);
    let (mut left, mut checksum) = (0, 0);
    while let Some(chunk) = chunks.next().await {
        match chunk.map_err(|status| anyhow!(root_cause(&status)))?.part {
            Some(Part::Data(data)) => {
                if left == 0 {
                    let extent = later.next().with_context(damaged)?;
                    file.seek(SeekFrom::Start(extent.offset)).await.with_context(unwritable)?;
                    left = extent.bytes;
                }
                // No chunk spans two extents.
                left = left.checked_sub(data.len() as u64).with_context(damaged)?;
                checksum = crc32c::crc32c_append(checksum, &data);
                file.write_all(&data).await.with_context(unwritable)?;
                // A seek would hold back the error of a write that is still under way.
                if left == 0 {
                    file.flush().await.with_context(unwritable)?;
                }
            }
            Some(Part::Checksum(expected)) => {
                let is_all = extents == [WHOLE] || (left == 0 && later.next().is_none());
                ensure!(is_all && checksum == expected, damaged());
                file.flush().await.with_context(unwritable)?;
                return Ok(file);
            }
            Some(Part::File(_)) | None => break,
        }
    }
    bail!("the transfer of {} broke off", path.display())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_leave_their_folder() {
        assert!(plain_name("model.safetensors").is_ok());
        for name in ["", "..", ".lock", "../x", "/etc/x", "a/b", "a\\b", "a\0", &"a".repeat(129)] {
            assert!(plain_name(name).is_err(), "{name:?}");
        }
    }

    #[tokio::test]
    async fn only_a_whole_unchanged_transfer_succeeds() {
        let folder = tempfile::tempdir().unwrap();
        let from = folder.path().join("from");
        let to = folder.path().join("to");
        let contents: Vec<u8> = (0..CHUNK_BYTES + 5).map(|index| (index % 251) as u8).collect();
        std::fs::write(&from, &contents).unwrap();
        let (sender, mut receiver) = mpsc::channel(8);
        send(&from, &sender, |chunk| chunk).await.unwrap();
        let mut chunks = Vec::new();
        receiver.recv_many(&mut chunks, 8).await;
        let deliver =
            |chunks: &[FileChunk]| receive(tokio_stream::iter(chunks.to_vec()).map(Ok), &to);

        deliver(&chunks).await.unwrap();
        assert_eq!(std::fs::read(&to).unwrap(), contents);
        assert!(deliver(&chunks[..2]).await.unwrap_err().to_string().contains("broke off"));
        chunks.swap(0, 1);
        assert!(deliver(&chunks).await.unwrap_err().to_string().contains("damaged"));
    }
}
