//! From the settings to the clients of one bucket.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Key, AwsCredential};
use object_store::{Certificate, ClientOptions, RetryConfig, StaticCredentialProvider};

use crate::credentials::{ProfileKeys, Source, keys_in_variables};
use crate::runtime::start;
use crate::settings::Settings;

pub const CONNECT_DEADLINE: Duration = Duration::from_secs(5);
/// The library's own retries are brief, since it cannot tell a bad certificate from an outage.
const RETRIES: Duration = Duration::from_millis(250);

pub struct Server {
    builder: AmazonS3Builder,
    options: ClientOptions,
    pub source: Source,
    pub profile_keys: Option<Arc<ProfileKeys>>,
}

impl Server {
    /// Nothing is sent yet.
    pub fn of(bucket: &str) -> Result<Self> {
        choose_cryptography();
        let settings = Settings::load()?;
        let source = Source::choose(&settings)?;
        let retry = RetryConfig { retry_timeout: RETRIES, ..RetryConfig::default() };
        let mut builder = AmazonS3Builder::new().with_retry(retry);
        let mut options = ClientOptions::new().with_connect_timeout(CONNECT_DEADLINE);
        for (name, value) in settings.variables.iter().filter(|it| it.0.starts_with("AWS_")) {
            match name.to_lowercase().parse() {
                Ok(Key::Client(key)) => options = options.with_config(key, value),
                Ok(key) => builder = builder.with_config(key, value),
                Err(_) => {}
            }
        }
        if let Some(region) = settings.in_profile("region") {
            builder = builder.with_config(Key::DefaultRegion, region);
        }
        let region = builder.get_config_value(&Key::Region).unwrap_or_default();
        ensure!(
            region.bytes().all(|byte| byte.is_ascii_graphic()),
            "AWS_REGION, or the profile's region, holds a space or a line break. Remove it"
        );
        if let Some(endpoint) = settings.endpoint() {
            check_endpoint(endpoint)?;
            builder = builder.with_config(Key::S3Endpoint, endpoint);
            options = options.with_allow_http(endpoint.starts_with("http://"));
        }
        options = with_authorities(options, &settings)?;
        // Not every store has the call that deletes many objects at once.
        builder = builder.with_bucket_name(bucket).with_disable_bulk_delete(true);
        let fixed = |keys| Arc::new(StaticCredentialProvider::new(keys));
        let mut profile_keys = None;
        builder = match source {
            Source::Role | Source::InstanceRole => builder,
            Source::Variables => builder.with_credentials(fixed(keys_in_variables(&settings)?)),
            Source::Unsigned => {
                let (key_id, secret_key, token) = Default::default();
                let none = AwsCredential { key_id, secret_key, token };
                builder.with_skip_signature(true).with_credentials(fixed(none))
            }
            Source::Profile => {
                let keys = Arc::new(start(ProfileKeys::new(settings)).wait()?);
                builder.with_credentials(profile_keys.insert(keys).clone())
            }
        };
        Ok(Self { builder, options, source, profile_keys })
    }

    /// A request may go for as long as `silence` without an answer.
    pub fn options(&self, silence: Duration) -> ClientOptions {
        self.options.clone().with_read_timeout(silence).with_timeout(20 * silence)
    }

    pub fn client(&self, silence: Duration) -> Result<AmazonS3> {
        self.builder.clone().with_client_options(self.options(silence)).build().map_err(|_| {
            anyhow!(
                "cannot set up a connection to S3. Check the AWS_ variables, and that this machine has ca-certificates"
            )
        })
    }
}

impl std::fmt::Debug for Server {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Server").field("source", &self.source).finish_non_exhaustive()
    }
}

pub fn choose_cryptography() {
    #[allow(deprecated, reason = "the cluster's connections use ring too")]
    let provider = rustls::crypto::ring::default_provider();
    // It fails only if there is one already.
    let _ = provider.install_default();
}

fn check_endpoint(endpoint: &str) -> Result<()> {
    let is_sound = |url: reqwest::Url| {
        matches!(url.scheme(), "http" | "https") && url.has_host() && url.query().is_none()
    };
    ensure!(
        endpoint.parse().is_ok_and(is_sound) && !endpoint.contains(['@', ' ']),
        "AWS_ENDPOINT_URL, or the profile's endpoint_url, must look like https://host:port, with no user or password in it"
    );
    Ok(())
}

/// A bundle takes the place of the system's authorities, as it does in AWS's tools.
fn with_authorities(options: ClientOptions, settings: &Settings) -> Result<ClientOptions> {
    let named = (settings.variable("AWS_CA_BUNDLE").map(|path| ("AWS_CA_BUNDLE", path)))
        .or_else(|| Some(("the profile's ca_bundle", settings.in_profile("ca_bundle")?)));
    let Some((setting, path)) = named else { return Ok(options) };
    let pem = std::fs::read(path).with_context(|| format!("cannot read {setting}, {path}"))?;
    let authorities = Certificate::from_pem_bundle(&pem).unwrap_or_default();
    ensure!(!authorities.is_empty(), "{setting}, {path}, holds no certificate. Name a PEM file");
    let options = options.with_no_system_certificates(true);
    Ok(authorities.into_iter().fold(options, ClientOptions::with_root_certificate))
}
