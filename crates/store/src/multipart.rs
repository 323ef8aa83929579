//! Multipart uploads. The parts of one that never ends are charged for, and show in no listing of
//! objects.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use object_store::client::{HttpConnector, HttpRequest, HttpRequestBody, ReqwestConnector};
use object_store::path::Path as Key;
use object_store::signer::{Method, SignedUrlOptions, Signer};
use object_store::{MultipartId, PutPayload};
use serde::Deserialize;

use crate::bucket::SILENCE;
use crate::runtime::start;
use crate::transfer::PARTS_AT_ONCE;
use crate::{Bucket, Unavailable, Url};

/// The answer to `ListMultipartUploads`.
#[derive(Default, Deserialize)]
struct Listing {
    #[serde(default, rename = "Upload")]
    uploads: Vec<Upload>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Upload {
    key: String,
    upload_id: MultipartId,
}

impl Bucket {
    /// `read_part` gives nothing at the end.
    pub(crate) fn put_in_parts(
        &self,
        url: &Url,
        read_part: impl FnMut() -> Result<Vec<u8>>,
    ) -> Result<()> {
        let id = self.call(&self.writer, url, |store, url| async move {
            store.create_multipart(&url.key).await
        })?;
        self.send_parts(url, &id, read_part).inspect_err(|_| self.abort(url, id.clone()))
    }

    fn send_parts(
        &self,
        url: &Url,
        id: &MultipartId,
        mut read_part: impl FnMut() -> Result<Vec<u8>>,
    ) -> Result<()> {
        let send = |index: usize, contents: &PutPayload| {
            let id = id.clone();
            let contents = contents.clone();
            self.send(&self.writer, url, move |store, url| async move {
                store.put_part(&url.key, &id, index, contents).await
            })
        };
        let mut on_their_way = VecDeque::new();
        let mut parts = vec![];
        loop {
            while on_their_way.len() < PARTS_AT_ONCE
                && let Some(part) = Some(read_part()?).filter(|part| !part.is_empty())
            {
                let contents = PutPayload::from(part);
                let pending = send(parts.len() + on_their_way.len(), &contents);
                on_their_way.push_back((contents, pending));
            }
            let Some((contents, pending)) = on_their_way.pop_front() else { break };
            let part = match pending.wait() {
                Err(error) if error.is::<Unavailable>() => {
                    self.outlast_outage(|| send(parts.len(), &contents).wait())
                }
                other => other,
            };
            parts.push(part?);
        }
        let id = id.clone();
        self.call(&self.writer, url, move |store, url| async move {
            store.complete_multipart(&url.key, &id, parts).await.map(drop)
        })
    }

    /// Drops the parts that interrupted uploads have left in `folder`, of the objects whose names
    /// there `is_ours` accepts. It does nothing where the server does not allow that.
    pub fn abort_uploads(&self, folder: &Url, is_ours: impl Fn(&str) -> bool) {
        for Upload { key, upload_id } in self.list_uploads(folder).unwrap_or_default().uploads {
            let Ok(key) = Key::parse(key) else { continue };
            let url = Url { key, ..folder.clone() };
            if url.below(folder).is_some_and(&is_ours) {
                self.abort(&url, upload_id);
            }
        }
    }

    /// The first thousand. The library lacks this call, but signs it.
    fn list_uploads(&self, folder: &Url) -> Result<Listing> {
        let server = self.server.as_ref().context("there is no server")?;
        let signer = server.client(SILENCE)?;
        let client = ReqwestConnector::default().connect(&server.options(SILENCE))?;
        let prefix: String = folder.key.parts().map(|part| format!("{}/", part.as_ref())).collect();
        let query = SignedUrlOptions::new().with_query([("uploads", ""), ("prefix", &*prefix)]);
        let listing = start(async move {
            let valid_for = std::time::Duration::from_secs(900);
            let address =
                signer.signed_url_opts(Method::GET, &Key::default(), valid_for, &query).await?;
            let mut request = HttpRequest::new(HttpRequestBody::empty());
            *request.uri_mut() = address.as_str().parse()?;
            let answer = client.execute(request).await?.into_body().bytes().await?;
            Ok(quick_xml::de::from_reader(&answer[..])?)
        });
        listing.wait()
    }

    fn abort(&self, url: &Url, id: MultipartId) {
        let aborted = self.send(&self.writer, url, move |store, url| async move {
            store.abort_multipart(&url.key, &id).await
        });
        let _ = aborted.wait();
    }
}
