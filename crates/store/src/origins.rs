//! The objects that this process keeps copies of, so that a worker can be sent to the original.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::{Bucket, Url};

static ORIGINS: Mutex<BTreeMap<PathBuf, (Bucket, Url)>> = Mutex::new(BTreeMap::new());

impl Bucket {
    /// `path` is a file or a folder, which stands for `url`.
    pub fn note_copy(&self, url: &Url, path: &Path) {
        ORIGINS.lock().unwrap().insert(path.into(), (self.clone(), url.clone()));
    }
}

/// Where a bucket may have this file. Nothing says that it is there yet, or still the same.
pub fn origin_of(file: &Path) -> Option<(Bucket, Url)> {
    let origins = ORIGINS.lock().unwrap();
    let (path, (bucket, url)) = file.ancestors().find_map(|it| origins.get_key_value(it))?;
    let mut below = file.strip_prefix(path).ok()?.iter();
    let url = below.try_fold(url.clone(), |url, name| url.join(name.to_str()?).ok())?;
    Some((bucket.clone(), url))
}
