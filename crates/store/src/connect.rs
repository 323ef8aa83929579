//! Finds the server and the credentials where AWS's own tools look for them.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey as Setting};
use object_store::{BackoffConfig, ClientConfigKey, RetryConfig};

/// Lets the machine's own role be used. Asking for it anywhere but on EC2 would take long to fail.
const INSTANCE_ROLE_VARIABLE: &str = "COORD_S3_INSTANCE_ROLE";
/// Any of these says how requests are to be signed.
const CREDENTIAL_VARIABLES: [&str; 6] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
];
/// As does either of these, if it is on.
const CREDENTIAL_SWITCHES: [&str; 2] = ["AWS_SKIP_SIGNATURE", INSTANCE_ROLE_VARIABLE];
const CONNECT_DEADLINE: Duration = Duration::from_secs(5);

/// How long a request may go without a sign of life, and be tried again.
pub struct Patience {
    pub silence: Duration,
    pub retries: Duration,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Empty for Amazon's own.
pub fn endpoint() -> String {
    let names = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
    let named = names.into_iter().find_map(variable);
    named.or_else(|| profile().remove("endpoint_url")).unwrap_or_default()
}

pub fn connect(bucket: &str, patience: Patience) -> Result<AmazonS3> {
    #[allow(deprecated, reason = "the cluster's connections use ring too")]
    let provider = rustls::crypto::ring::default_provider();
    // It fails only if there is one already.
    let _ = provider.install_default();
    let backoff = BackoffConfig { max_backoff: Duration::from_secs(2), ..BackoffConfig::default() };
    let retry = RetryConfig { backoff, max_retries: 1000, retry_timeout: patience.retries };
    let seconds = |duration: Duration| format!("{}s", duration.as_secs());
    let builder = with_credentials(with_endpoint(AmazonS3Builder::from_env())?)?
        .with_bucket_name(bucket)
        .with_retry(retry)
        .with_config(Setting::Client(ClientConfigKey::ConnectTimeout), seconds(CONNECT_DEADLINE))
        .with_config(Setting::Client(ClientConfigKey::ReadTimeout), seconds(patience.silence))
        .with_config(Setting::Client(ClientConfigKey::Timeout), seconds(20 * patience.silence));
    builder.build().map_err(|_| {
        anyhow!(
            "cannot set up a connection to S3. Set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, \
             check the other AWS_ variables, and that this machine has ca-certificates"
        )
    })
}

fn with_endpoint(builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
    let endpoint = endpoint();
    if endpoint.is_empty() {
        return Ok(builder);
    }
    let is_sound = |url: reqwest::Url| {
        matches!(url.scheme(), "http" | "https") && url.has_host() && url.query().is_none()
    };
    ensure!(
        endpoint.parse().is_ok_and(is_sound) && !endpoint.contains(['@', ' ']),
        "AWS_ENDPOINT_URL must look like https://host:port, with no user or password in it"
    );
    let is_plain = endpoint.starts_with("http://");
    Ok(builder.with_config(Setting::S3Endpoint, endpoint).with_allow_http(is_plain))
}

fn with_credentials(mut builder: AmazonS3Builder) -> Result<AmazonS3Builder> {
    let mut profile = profile();
    let mut settings = vec![(Setting::Region, "region")];
    let is_on = |value: String| matches!(&*value.to_lowercase(), "1" | "true" | "on" | "yes" | "y");
    let is_settled = CREDENTIAL_VARIABLES.into_iter().any(|name| variable(name).is_some())
        || CREDENTIAL_SWITCHES.into_iter().filter_map(variable).any(is_on);
    if !is_settled {
        ensure!(
            profile.contains_key("aws_access_key_id"),
            "there are no credentials for S3. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
             AWS_PROFILE to a profile with keys, {INSTANCE_ROLE_VARIABLE}=1 on EC2, or \
             AWS_SKIP_SIGNATURE=true for a public bucket"
        );
        settings.extend([
            (Setting::AccessKeyId, "aws_access_key_id"),
            (Setting::SecretAccessKey, "aws_secret_access_key"),
            (Setting::Token, "aws_session_token"),
        ]);
    }
    for (setting, name) in settings {
        if let (None, Some(value)) = (builder.get_config_value(&setting), profile.remove(name)) {
            builder = builder.with_config(setting, value);
        }
    }
    // These go into headers, which cannot hold just anything.
    let mut values = [Setting::AccessKeyId, Setting::Token, Setting::Region].into_iter();
    ensure!(
        values.all(|setting| {
            let value = builder.get_config_value(&setting).unwrap_or_default();
            value.bytes().all(|byte| byte.is_ascii_graphic())
        }),
        "AWS_ACCESS_KEY_ID, AWS_SESSION_TOKEN or AWS_REGION holds a space or a line break. Remove it"
    );
    Ok(builder)
}

/// The keys of `AWS_PROFILE` in `~/.aws/config` and `~/.aws/credentials`.
fn profile() -> HashMap<String, String> {
    let name = variable("AWS_PROFILE").unwrap_or("default".into());
    let files = [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")];
    let texts = files.into_iter().filter_map(|(named_by, usual)| {
        let usual = || Some(std::env::home_dir()?.join(".aws").join(usual));
        std::fs::read_to_string(variable(named_by).map(PathBuf::from).or_else(usual)?).ok()
    });
    texts.flat_map(|text| section(&text, &name)).collect()
}

fn section(text: &str, name: &str) -> HashMap<String, String> {
    let (mut is_inside, mut values) = (false, HashMap::new());
    for line in text.trim_start_matches('\u{feff}').lines().map(str::trim) {
        if let Some((heading, _)) = line.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            is_inside = heading.trim().trim_start_matches("profile ").trim() == name;
        } else if let Some((key, value)) = line.split_once('=').filter(|_| is_inside) {
            values.insert(key.trim().to_lowercase(), value.trim().to_owned());
        }
    }
    values
}

#[cfg(test)]
mod tests {
    use super::section;

    #[test]
    fn a_profile_is_found_under_either_heading() {
        let text = "\u{feff}[default]\r\nregion=a\r\n[profile lab] # ours\n#region = b\nRegion = c\n[other]\nregion=d";
        assert_eq!(
            [&*section(text, "default")["region"], &*section(text, "lab")["region"]],
            ["a", "c"]
        );
        assert!(section(text, "absent").is_empty());
    }
}
