//! Tries each call that uploads will need, before there is anything to lose.

use std::io::Read;

use anyhow::{Context, Result};

use crate::bucket::allowed;
use crate::{Bucket, Url};

/// It stays behind where it may not be deleted.
pub const PROBE_FILE: &str = ".coord-probe";

impl Bucket {
    /// Fails unless objects in `folder` can be written, replaced, listed and read. Multipart
    /// uploads are done without from now on if they are refused. Returns whether deleting is allowed.
    pub fn probe(&mut self, folder: &Url) -> Result<bool> {
        let url = folder.join(PROBE_FILE)?;
        let contents = || b"coord wrote this to try the bucket. It may be deleted.\n".to_vec();
        self.put(&url, contents()).with_context(|| format!("cannot write in {folder}"))?;
        let tried = (|| {
            let mut parts = Some(contents());
            if !allowed(self.put_in_parts(&url, || Ok(parts.take().unwrap_or_default())))? {
                (self.put(&url, contents()))
                    .with_context(|| format!("cannot replace an object in {folder}"))?;
                self.lacks_multipart = true;
            }
            // Another launch may have deleted it.
            if let Some(object) = self.list(folder)?.iter().find(|object| object.url == url) {
                (self.open(object).read_to_end(&mut vec![]))
                    .with_context(|| format!("cannot read in {folder}"))?;
            }
            Ok(())
        })();
        let deleted = self.try_delete(&url);
        tried.and(deleted)
    }
}
