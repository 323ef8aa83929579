//! Downloads over HTTP. Proxies come from `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ring::digest;
use ureq::http::{Method, Request, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Body};

use super::Hub;

const MAX_REDIRECTS: usize = 10;
const ANNOUNCED_FROM_BYTES: u64 = 10 << 20;
/// Where Debian, Red Hat, SUSE and Alpine keep their authorities.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub struct Client {
    agent: Agent,
    /// The only one that is shown the token.
    origin: String,
    token: Option<String>,
}

pub enum Answer {
    File(Box<Download>),
    Absent,
    Forbidden,
}

pub struct Download {
    pub commit: Option<String>,
    /// The hub states it for large files.
    pub sha256: Option<String>,
    body: Body,
}

fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    Some(format!("{}://{}", uri.scheme()?, uri.authority()?))
}

fn is_sha256(text: &str) -> bool {
    text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Client {
    pub fn new(hub: &Hub) -> Result<Self> {
        #[allow(deprecated, reason = "the cluster's connections use ring too")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(authorities(&hub.certificates));
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("coord/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(hub.patience))
            .timeout_connect(Some(hub.patience))
            .timeout_per_read(Some(hub.patience));
        let token = hub.token.clone().or_else(|| fs::read_to_string(&hub.token_file).ok());
        Ok(Self {
            agent: config.build().new_agent(),
            origin: origin(&hub.endpoint)
                .with_context(|| format!("HF_ENDPOINT is {}, not a URL", hub.endpoint))?,
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        })
    }

    /// Follows redirects itself, because the hub describes a file in the answer that redirects.
    pub fn ask(&self, method: Method, url: &str) -> Result<Answer> {
        let (mut url, mut commit, mut sha256) = (url.to_owned(), None, None);
        for _ in 0..MAX_REDIRECTS {
            let origin = origin(&url).with_context(|| format!("{url} is not a URL"))?;
            let mut request = Request::builder().method(method.clone()).uri(&url);
            if let Some(token) = self.token.as_ref().filter(|_| origin == self.origin) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            let response = self.agent.run(request.body(())?).with_context(|| {
                format!(
                    "{origin} cannot be reached (check HF_ENDPOINT, HTTPS_PROXY and SSL_CERT_FILE)"
                )
            })?;
            let header = |name| Some(response.headers().get(name)?.to_str().ok()?.to_owned());
            commit = commit.or(header("x-repo-commit"));
            let tag = header("x-linked-etag").map(|tag| tag.trim_matches('"').to_owned());
            sha256 = sha256.or(tag.filter(|tag| is_sha256(tag)));
            match (response.status().as_u16(), header("location")) {
                (200, _) => {
                    let body = response.into_body();
                    return Ok(Answer::File(Box::new(Download { commit, sha256, body })));
                }
                (301..=308, Some(path)) if path.starts_with('/') => url = origin + &path,
                (301..=308, Some(location)) => url = location,
                (405 | 501, _) if method == Method::HEAD => return self.ask(Method::GET, &url),
                (404, _) => return Ok(Answer::Absent),
                (401 | 403, _) => return Ok(Answer::Forbidden),
                _ => bail!("{origin} answered {}. Try again later", response.status()),
            }
        }
        bail!("{url} redirects more than {MAX_REDIRECTS} times")
    }
}

fn authorities(named: &[PathBuf]) -> RootCerts {
    let system = SYSTEM_BUNDLES.map(PathBuf::from);
    let files = if named.is_empty() { &system[..] } else { named }.iter().flat_map(|path| {
        fs::read_dir(path).map_or(vec![path.clone()], |folder| {
            folder.flatten().map(|entry| entry.path()).collect()
        })
    });
    let mut certificates = Vec::new();
    for pem in files.filter_map(|path| fs::read(path).ok()) {
        certificates.extend(parse_pem(&pem).filter_map(|item| match item {
            Ok(PemItem::Certificate(certificate)) => Some(certificate),
            _ => None,
        }));
    }
    RootCerts::new_with_certs(&certificates)
}

impl Download {
    /// The file appears only when it is whole.
    pub fn save(self, path: &Path) -> Result<()> {
        let size = self.body.content_length().unwrap_or(0);
        let mut bar = ProgressBar::hidden();
        if size >= ANNOUNCED_FROM_BYTES {
            tracing::info!("downloading {} MiB into {}", size >> 20, path.display());
            let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {eta}")?;
            bar = coord_telemetry::bar::new(size).with_style(style);
        }
        let mut draft = coord_os::temporary::draft_of(path)?;
        let (mut reader, mut buffer) = (bar.wrap_read(self.body.into_reader()), vec![0; 1 << 16]);
        let mut hasher = digest::Context::new(&digest::SHA256);
        while let count @ 1.. = reader.read(&mut buffer)? {
            hasher.update(&buffer[..count]);
            draft.write_all(&buffer[..count])?;
        }
        bar.finish_and_clear();
        let hash: String = hasher.finish().as_ref().iter().map(|b| format!("{b:02x}")).collect();
        ensure!(self.sha256.is_none_or(|stated| stated == hash), "it does not match its SHA-256");
        draft.as_file().sync_all()?;
        draft.persist(path)?;
        Ok(())
    }
}
