//! Downloads over HTTP.

use std::fs;
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use ring::digest;
use ureq::http::{Method, Request, Response, Uri};
use ureq::tls::{PemItem, RootCerts, TlsConfig, parse_pem};
use ureq::{Agent, Body};

use super::Hub;

const MAX_REDIRECTS: usize = 10;
const MAX_RETRIES: u32 = 4;
/// The hub counts requests in windows of five minutes.
const MAX_WAIT_SECONDS: u64 = 300;
const ANNOUNCED_FROM_BYTES: u64 = 10 << 20;
/// Where Debian, Red Hat, SUSE and Alpine keep their authorities.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub struct Client<'a> {
    hub: &'a Hub,
    agent: Agent,
    /// The only one that is shown the token.
    origin: String,
    token: Option<String>,
}

pub enum Answer {
    File(Box<Download>),
    /// With the commit only if the hub itself says that this commit lacks the file. A mirror or a
    /// proxy may answer 404 for any reason.
    Absent {
        commit: Option<String>,
    },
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

impl<'a> Client<'a> {
    pub fn new(hub: &'a Hub) -> Result<Self> {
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
        let token = hub.token.clone().or_else(|| coord_os::text::read(&hub.token_file).ok());
        Ok(Self {
            hub,
            agent: config.build().new_agent(),
            origin: origin(&hub.endpoint)
                .with_context(|| format!("HF_ENDPOINT is {}, not a URL", hub.endpoint))?,
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        })
    }

    pub fn token_advice(&self) -> &'static str {
        match self.hub.sends_token {
            true => "A private or gated model needs HF_TOKEN",
            false => {
                "A private or gated model needs HF_TOKEN, with HF_HUB_DISABLE_IMPLICIT_TOKEN unset"
            }
        }
    }

    /// Follows redirects itself, because the hub describes a file in the answer that redirects.
    pub fn ask(&self, method: Method, url: &str) -> Result<Answer> {
        let name = url.rsplit('/').next().unwrap_or(url);
        let mut url = url.to_owned();
        let mut commit = None;
        let mut sha256 = None;
        for _ in 0..MAX_REDIRECTS {
            let origin = origin(&url).with_context(|| format!("{url} is not a URL"))?;
            let response = self.send_until_served(&method, &url, &origin)?;
            let header = |name| header(&response, name).map(String::from);
            let is_described = commit.is_some() || sha256.is_some();
            commit = commit.or(header("x-repo-commit"));
            let tag = header("x-linked-etag").map(|tag| tag.trim_matches('"').to_owned());
            sha256 = sha256.or(tag.filter(|tag| is_sha256(tag)));
            match (response.status().as_u16(), header("location")) {
                (200, _) if header("content-type").is_some_and(|it| it.contains("text/html")) => {
                    bail!(
                        "{origin} answered with a web page in place of the file. Check HF_ENDPOINT, and whether the network wants a login"
                    )
                }
                (200, _) => {
                    let body = response.into_body();
                    return Ok(Answer::File(Box::new(Download { commit, sha256, body })));
                }
                (301..=308, Some(path)) if path.starts_with('/') => url = origin + &path,
                (301..=308, Some(location)) => url = location,
                (405 | 501, _) if method == Method::HEAD => return self.ask(Method::GET, &url),
                // Once the hub has described the file, it exists, whatever its storage says.
                (404, _) if !is_described || origin == self.origin => {
                    let is_certain = header("x-error-code").is_some_and(|it| it == "EntryNotFound");
                    let commit = header("x-repo-commit").filter(|_| is_certain);
                    return Ok(Answer::Absent { commit });
                }
                (401 | 403, _) => return Ok(Answer::Forbidden),
                _ => bail!("{origin} answered {} for {name}. Try again later", response.status()),
            }
        }
        bail!("{url} redirects more than {MAX_REDIRECTS} times")
    }

    /// Waits and asks again while the server is busy.
    fn send_until_served(
        &self,
        method: &Method,
        url: &str,
        origin: &str,
    ) -> Result<Response<Body>> {
        for retry in 0..MAX_RETRIES {
            let response = self.send(method, url, origin)?;
            let status = response.status();
            let seconds = wait_asked(&response).unwrap_or(1 << retry);
            if !matches!(status.as_u16(), 429 | 500 | 502..=504) || seconds > MAX_WAIT_SECONDS {
                return Ok(response);
            }
            tracing::info!("{origin} answered {status}; trying again in {seconds} s");
            std::thread::sleep(Duration::from_secs(seconds));
        }
        self.send(method, url, origin)
    }

    fn send(&self, method: &Method, url: &str, origin: &str) -> Result<Response<Body>> {
        let mut request = Request::builder().method(method).uri(url);
        let is_trusted = self.hub.sends_token && origin == self.origin;
        if is_trusted && let Some(token) = &self.token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let request = request.body(())?;
        let (variable, proxy) = self.hub.proxies.choose(request.uri())?.unzip();
        let request = self.agent.configure_request(request).proxy(proxy).build();
        self.agent.run(request).with_context(|| match variable {
            Some(name) => format!("{origin} cannot be reached through the proxy in {name} (check that, HF_ENDPOINT and SSL_CERT_FILE)"),
            None => format!("{origin} cannot be reached (check HF_ENDPOINT, HTTPS_PROXY and SSL_CERT_FILE)"),
        })
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// In seconds. The hub's own header reads `"resolvers";r=0;t=55` once no requests remain.
fn wait_asked(response: &Response<Body>) -> Option<u64> {
    let until_reset = || header(response, "ratelimit")?.split_once(";r=0;t=").map(|(_, it)| it);
    header(response, "retry-after").or_else(until_reset)?.parse().ok()
}

fn authorities(named: &[PathBuf]) -> RootCerts {
    // Windows keeps its authorities in no file.
    if cfg!(windows) && named.is_empty() {
        return RootCerts::PlatformVerifier;
    }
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
        let mut reader = bar.wrap_read(self.body.into_reader());
        let mut buffer = vec![0; 1 << 16];
        let mut hasher = digest::Context::new(&digest::SHA256);
        while let count @ 1.. = reader.read(&mut buffer)? {
            hasher.update(&buffer[..count]);
            draft.write_all(&buffer[..count])?;
        }
        bar.finish_and_clear();
        let hash: String = hasher.finish().as_ref().iter().map(|b| format!("{b:02x}")).collect();
        ensure!(self.sha256.is_none_or(|stated| stated == hash), "it does not match its SHA-256");
        draft.as_file().sync_all()?;
        let (_locked, draft) = draft.into_parts();
        coord_os::temporary::publish(draft, path)?;
        Ok(())
    }
}
