//! The requests to one bucket.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::{Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt};

use crate::Url;
use crate::connect::{Patience, connect};
use crate::failure::{Unavailable, explain};
use crate::runtime::{Pending, start};

const MAX_LISTED: usize = 1_000_000;
/// For a server that has answered before. One that never has is more likely misnamed than down.
const OUTAGE: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub url: Url,
    pub bytes: u64,
    /// Changes with its contents.
    pub(crate) version: String,
    pub(crate) tag: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Bucket {
    /// It gives up almost at once, and leaves the waiting to its callers.
    reader: Arc<dyn ObjectStore>,
    pub(crate) writer: Arc<dyn ObjectStore>,
    has_answered: Arc<AtomicBool>,
}

impl Bucket {
    /// That of `url`. Nothing is sent yet.
    pub fn of(url: &Url) -> Result<Self> {
        let reading = Patience { silence: Duration::from_secs(15), retries: PAUSE / 4 };
        let writing = Patience { silence: OUTAGE, retries: OUTAGE };
        Ok(Self {
            reader: Arc::new(connect(&url.bucket, reading)?),
            writer: Arc::new(connect(&url.bucket, writing)?),
            has_answered: Arc::default(),
        })
    }

    /// An empty one in this process, for tests.
    pub fn in_memory() -> Self {
        let store = Arc::new(InMemory::new());
        Self { reader: store.clone(), writer: store, has_answered: Arc::default() }
    }

    /// Everything below `folder`, in the order of the keys.
    pub fn list_all(&self, folder: &Url) -> Result<Vec<Object>> {
        let found = self.ask(folder, |store, url| async move {
            store.list(Some(&url.key)).take(MAX_LISTED + 1).try_collect().await
        })?;
        sorted(folder, found)
    }

    /// Likewise, what is in `folder` itself.
    pub fn list(&self, folder: &Url) -> Result<Vec<Object>> {
        let found = self.ask(folder, |store, url| async move {
            Ok(store.list_with_delimiter(Some(&url.key)).await?.objects)
        })?;
        sorted(folder, found)
    }

    pub fn find(&self, url: &Url) -> Result<Option<Object>> {
        if url.file_name().is_empty() {
            return Ok(None);
        }
        let found =
            self.ask(url, |store, url| async move { optional(store.head(&url.key).await) })?;
        Ok(found.map(|meta| object(url, meta)))
    }

    /// The whole of a small object.
    pub fn get(&self, url: &Url) -> Result<Option<Vec<u8>>> {
        self.ask(url, |store, url| async move {
            let whole = async { Ok(store.get(&url.key).await?.bytes().await?.into()) };
            optional(whole.await)
        })
    }

    /// One try at a part of an object. An outage is an [`Unavailable`].
    pub fn read_once(&self, url: &Url, part: Range<u64>) -> Result<Vec<u8>> {
        self.start_reading(url, part, None).wait()
    }

    /// With a `tag`, it fails if the object has since been replaced.
    pub(crate) fn start_reading(
        &self,
        url: &Url,
        part: Range<u64>,
        tag: Option<String>,
    ) -> Pending<Result<Vec<u8>>> {
        let (store, url) = (self.reader.clone(), url.clone());
        start(async move {
            let options =
                GetOptions { range: Some(part.into()), if_match: tag, ..Default::default() };
            let bytes = async { store.get_opts(&url.key, options).await?.bytes().await }.await;
            bytes.map(Vec::from).map_err(|error| explain(&url, &error))
        })
    }

    pub fn put(&self, url: &Url, contents: Vec<u8>) -> Result<()> {
        let (store, key) = (self.writer.clone(), url.key.clone());
        finish(url, start(async move { store.put(&key, contents.into()).await.map(drop) }))
    }

    /// It need not exist.
    pub fn delete(&self, url: &Url) -> Result<()> {
        let (store, key) = (self.writer.clone(), url.key.clone());
        finish(url, start(async move { optional(store.delete(&key).await).map(drop) }))
    }

    fn ask<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send + 'static>(
        &self,
        url: &Url,
        request: impl Fn(Arc<dyn ObjectStore>, Url) -> F,
    ) -> Result<T> {
        self.outlast_outage(|| finish(url, start(request(self.reader.clone(), url.clone()))))
    }

    pub(crate) fn outlast_outage<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let (started, mut has_warned) = (Instant::now(), false);
        loop {
            let may_wait = self.has_answered.load(Ordering::Relaxed) && started.elapsed() < OUTAGE;
            match attempt() {
                Err(error) if may_wait && error.is::<Unavailable>() => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("{error}. Trying again for {OUTAGE:?}");
                    }
                    std::thread::sleep(PAUSE);
                }
                result => {
                    return result.inspect(|_| self.has_answered.store(true, Ordering::Relaxed));
                }
            }
        }
    }
}

pub(crate) fn finish<T>(url: &Url, request: Pending<Result<T, Error>>) -> Result<T> {
    request.wait().map_err(|error| explain(url, &error))
}

fn optional<T>(result: Result<T, Error>) -> Result<Option<T>, Error> {
    match result {
        Err(Error::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}

fn object(beside: &Url, meta: ObjectMeta) -> Object {
    let version = format!("{} {}", meta.e_tag.as_deref().unwrap_or_default(), meta.last_modified);
    Object {
        url: Url { key: meta.location, ..beside.clone() },
        bytes: meta.size,
        version,
        tag: meta.e_tag,
    }
}

fn sorted(folder: &Url, found: Vec<ObjectMeta>) -> Result<Vec<Object>> {
    ensure!(
        found.len() <= MAX_LISTED,
        "{folder} holds over {MAX_LISTED} objects. Name a folder inside it"
    );
    let mut objects: Vec<_> = found.into_iter().map(|meta| object(folder, meta)).collect();
    // Some tools mark a folder with an empty object of its name.
    objects.retain(|object| object.url != *folder);
    objects.sort_by(|left, right| left.url.cmp(&right.url));
    Ok(objects)
}
