//! Whole objects, a few parts at a time, so that memory is bounded and an outage costs only parts.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Cursor, Read};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::bucket::Store;
use crate::runtime::Pending;
use crate::{Bucket, Object, Url};

const PART_BYTES: u64 = 8 << 20;
pub(crate) const PARTS_AT_ONCE: usize = 4;
/// S3 takes no more.
const MAX_PARTS: u64 = 10_000;
/// Nor more than this in one request.
const MAX_PUT_BYTES: u64 = 5 << 30;
/// How long a request of that size may take.
const MAX_PUT_TIME: Duration = Duration::from_secs(3600);

type Part = (Range<u64>, Pending<Result<Vec<u8>>>);

struct Download {
    bucket: Bucket,
    object: Object,
    asked_up_to: u64,
    on_their_way: VecDeque<Part>,
    current: Cursor<Vec<u8>>,
}

impl Download {
    /// Empty at the end.
    fn next_part(&mut self) -> Result<Vec<u8>> {
        let Object { url, bytes, tag, .. } = &self.object;
        let ask = |part: &Range<u64>| self.bucket.start_reading(url, part.clone(), tag.clone());
        while self.on_their_way.len() < PARTS_AT_ONCE && self.asked_up_to < *bytes {
            let part = self.asked_up_to..(self.asked_up_to + PART_BYTES).min(*bytes);
            self.asked_up_to = part.end;
            self.on_their_way.push_back((part.clone(), ask(&part)));
        }
        let Some((part, pending)) = self.on_their_way.pop_front() else { return Ok(vec![]) };
        let again = |_| self.bucket.outlast_outage(|| ask(&part).wait());
        let contents = pending.wait().or_else(again)?;
        ensure!(contents.len() as u64 == part.end - part.start, "{url} changed while it was read");
        Ok(contents)
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.current.position() == self.current.get_ref().len() as u64 {
            self.current = Cursor::new(self.next_part().map_err(io::Error::other)?);
        }
        self.current.read(buffer)
    }
}

impl Bucket {
    pub fn open(&self, object: &Object) -> impl Read + Send + use<> {
        Download {
            bucket: self.clone(),
            object: object.clone(),
            asked_up_to: 0,
            on_their_way: VecDeque::new(),
            current: Cursor::default(),
        }
    }

    /// The file is synced.
    pub fn download(&self, object: &Object, path: &Path) -> Result<()> {
        let copy =
            |mut file: File| io::copy(&mut self.open(object), &mut file).and(file.sync_all());
        (File::create(path).and_then(copy))
            .with_context(|| format!("cannot download to {}", path.display()))
    }

    /// The file up to its present length. The object appears whole, or not at all.
    pub fn upload(&self, path: &Path, url: &Url) -> Result<()> {
        let unreadable = || coord_os::files::cannot_read(path);
        let file = File::open(path).with_context(unreadable)?;
        let length = file.metadata().with_context(unreadable)?.len();
        self.check_takes(url, length)?;
        let part_bytes = match self.lacks_multipart {
            true => length,
            false => PART_BYTES.max(length.div_ceil(MAX_PARTS)),
        };
        let mut file = file.take(length);
        let mut read_part = || {
            let mut part = Vec::with_capacity(part_bytes.min(length) as usize);
            let read = file.by_ref().take(part_bytes).read_to_end(&mut part);
            read.map(|_| part).with_context(unreadable)
        };
        match &self.server {
            _ if length <= PART_BYTES => self.put(url, read_part()?),
            Some(server) if self.lacks_multipart => {
                let patient: Arc<dyn Store> = Arc::new(server.client(MAX_PUT_TIME)?);
                self.put_through(&patient, url, read_part()?.into())
            }
            _ => self.put_in_parts(url, read_part),
        }
    }

    /// Whether a file of this size can be uploaded.
    pub fn check_takes(&self, url: &Url, bytes: u64) -> Result<()> {
        ensure!(
            !self.lacks_multipart || bytes <= MAX_PUT_BYTES,
            "{url} refuses multipart uploads, which a file of {:.1} GB needs. Allow them for these credentials, or choose another --output_dir",
            bytes as f64 / 1e9
        );
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_of_any_number_of_parts_come_back_the_same() {
        let bucket = Bucket::in_memory();
        let folder = tempfile::tempdir().unwrap();
        let (url, path) = (Url::parse("s3://b/k").unwrap().unwrap(), folder.path().join("file"));
        let pattern: Vec<u8> = (0..251).collect();
        for length in [0, 1, PART_BYTES, 5 * PART_BYTES + 1].map(|length| length as usize) {
            let contents = &pattern.repeat(length / pattern.len() + 1)[..length];
            std::fs::write(&path, contents).unwrap();
            bucket.upload(&path, &url).unwrap();
            std::fs::remove_file(&path).unwrap();
            bucket.download(&bucket.find(&url).unwrap().unwrap(), &path).unwrap();
            assert!(std::fs::read(&path).unwrap() == contents, "{length} bytes");
        }
        let earlier = bucket.find(&url).unwrap().unwrap();
        bucket.upload(&path, &url).unwrap();
        assert!(format!("{:#}", bucket.download(&earlier, &path).unwrap_err()).contains("changed"));
    }

    #[test]
    fn without_multipart_uploads_no_file_may_exceed_five_gibibytes() {
        let (mut bucket, url) = (Bucket::in_memory(), Url::parse("s3://b").unwrap().unwrap());
        bucket.check_takes(&url, 6 << 30).unwrap();
        bucket.lacks_multipart = true;
        bucket.check_takes(&url, 5 << 30).unwrap();
        assert!(bucket.check_takes(&url, 6 << 30).unwrap_err().to_string().contains("6.4 GB"));
    }
}
