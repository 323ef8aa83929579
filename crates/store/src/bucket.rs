//! The requests to one bucket.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures_util::{StreamExt, TryStreamExt};
use object_store::memory::InMemory;
use object_store::multipart::MultipartStore;
use object_store::signer::Signer;
use object_store::{Error, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutPayload};

use crate::Url;
use crate::connect::Server;
use crate::credentials::Source;
use crate::failure::{Answer, Refused, Unavailable, explain};
use crate::runtime::{Pending, start};

const MAX_LISTED: usize = 1_000_000;
/// For a server that has answered before. One that never has is more likely misnamed than down.
const OUTAGE: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_secs(1);
/// How long a read may go without a sign of life.
pub(crate) const SILENCE: Duration = Duration::from_secs(15);
/// Of a request that the server has asked to be sent again.
const TRIES: u32 = 4;

pub(crate) trait Store: ObjectStore + MultipartStore {}
impl<T: ObjectStore + MultipartStore> Store for T {}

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
    reader: Arc<dyn Store>,
    /// It waits longer for an answer, which comes only once the request has been sent whole.
    pub(crate) writer: Arc<dyn Store>,
    pub(crate) server: Option<Arc<Server>>,
    /// The reader again, which shares its credentials.
    pub(crate) signer: Option<Arc<dyn Signer>>,
    has_answered: Arc<AtomicBool>,
    /// Found by [`Bucket::probe`].
    pub(crate) lacks_multipart: bool,
}

impl Bucket {
    /// That of `url`. Nothing is sent yet.
    pub fn of(url: &Url) -> Result<Self> {
        let server = Server::of(&url.bucket)?;
        let reader = Arc::new(server.client(SILENCE)?);
        let writer = Arc::new(server.client(OUTAGE)?);
        Ok(Self {
            signer: Some(reader.clone()),
            ..Self::new(reader, writer, Some(Arc::new(server)))
        })
    }

    /// An empty one in this process, for tests.
    pub fn in_memory() -> Self {
        let store = Arc::new(InMemory::new());
        Self::new(store.clone(), store, None)
    }

    fn new(reader: Arc<dyn Store>, writer: Arc<dyn Store>, server: Option<Arc<Server>>) -> Self {
        Self {
            reader,
            writer,
            server,
            signer: None,
            has_answered: Arc::default(),
            lacks_multipart: false,
        }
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
        let options = GetOptions { range: Some(part.into()), if_match: tag, ..Default::default() };
        self.send(&self.reader, url, |store, url| async move {
            Ok(store.get_opts(&url.key, options).await?.bytes().await?.into())
        })
    }

    pub fn put(&self, url: &Url, contents: Vec<u8>) -> Result<()> {
        self.put_through(&self.writer, url, contents.into())
    }

    pub(crate) fn put_through(
        &self,
        store: &Arc<dyn Store>,
        url: &Url,
        contents: PutPayload,
    ) -> Result<()> {
        self.call(store, url, |store, url| async move { store.put(&url.key, contents).await })?;
        Ok(())
    }

    /// It need not exist. False if the server does not allow it, which every caller must get by.
    pub fn try_delete(&self, url: &Url) -> Result<bool> {
        allowed(self.call(&self.writer, url, |store, url| async move {
            optional(store.delete(&url.key).await).map(drop)
        }))
    }

    pub(crate) fn ask<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send>(
        &self,
        url: &Url,
        request: impl FnOnce(Arc<dyn Store>, Url) -> F + Clone + Send + 'static,
    ) -> Result<T> {
        self.call(&self.reader, url, request)
    }

    /// Sends a request until it is answered, through an outage too.
    pub(crate) fn call<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send>(
        &self,
        store: &Arc<dyn Store>,
        url: &Url,
        request: impl FnOnce(Arc<dyn Store>, Url) -> F + Clone + Send + 'static,
    ) -> Result<T> {
        self.outlast_outage(|| self.send(store, url, request.clone()).wait())
    }

    /// Sends a request, and again at once if the server asks for that or there are newer keys.
    pub(crate) fn send<T: Send + 'static, F: Future<Output = Result<T, Error>> + Send>(
        &self,
        store: &Arc<dyn Store>,
        url: &Url,
        request: impl FnOnce(Arc<dyn Store>, Url) -> F + Clone + Send + 'static,
    ) -> Pending<Result<T>> {
        let store = store.clone();
        let url = url.clone();
        let is_renewable = self.server.as_ref().is_some_and(|it| it.source != Source::Variables);
        let mut profile = self.server.as_ref().and_then(|server| server.profile_keys.clone());
        start(async move {
            let mut tries = 1..TRIES;
            loop {
                let keys = match &profile {
                    Some(profile) => Some(profile.current().await),
                    None => None,
                };
                let error = match request.clone()(store.clone(), url.clone()).await {
                    Ok(answer) => return Ok(answer),
                    Err(error) => error,
                };
                let answer = Answer::of(&error);
                let error = explain(&url, &error, is_renewable);
                if answer.asks_for_retry() && tries.next().is_some() {
                    continue;
                }
                let renewable = profile.take().zip(keys).filter(|_| answer.may_be_about_keys());
                let Some((profile, refused)) = renewable else { return Err(error) };
                match profile.renew(&refused).await {
                    Ok(true) => {}
                    Ok(false) => return Err(error),
                    Err(why) => return Err(error.context(format!("{why:#}"))),
                }
            }
        })
    }

    pub(crate) fn outlast_outage<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        let started = Instant::now();
        let mut has_warned = false;
        loop {
            let may_wait = self.has_answered.load(Ordering::Relaxed) && started.elapsed() < OUTAGE;
            match attempt() {
                Err(error) if may_wait && error.is::<Unavailable>() => {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!("{error:#}. Trying again for {OUTAGE:?}");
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

/// False for a call that the server lacks or denies.
pub(crate) fn allowed(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(error) if error.is::<Refused>() => Ok(false),
        other => other.map(|()| true),
    }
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
