//! Who signs the requests, and how keys that have expired are replaced.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use object_store::CredentialProvider;
use object_store::aws::AwsCredential;
use serde::Deserialize;
use tokio::sync::Mutex;

use crate::settings::Settings;

/// Lets the machine's own role be used. Asking for it anywhere but on EC2 would take long to fail.
const INSTANCE_ROLE: &str = "COORD_S3_INSTANCE_ROLE";
const KEYS: [&str; 2] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"];
const WEB_IDENTITY: [&str; 2] = ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"];
const TASK: [&str; 1] = ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"];
const POD: [&str; 2] =
    ["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"];
const PROCESS_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Unsigned,
    Variables,
    Profile,
    /// That of a pod or a task. The library fetches and renews its keys.
    Role,
    InstanceRole,
}

impl Source {
    /// The library takes the instance's role whenever it finds no whole set of variables, and that
    /// role may be another team's. So half a set is refused here.
    pub fn choose(settings: &Settings) -> Result<Self> {
        let is_set = |name: &str| settings.variable(name).is_some();
        let is_on = |name| {
            let value = settings.variable(name).unwrap_or_default().to_lowercase();
            matches!(&*value, "1" | "true" | "on" | "yes" | "y")
        };
        if is_on("AWS_SKIP_SIGNATURE") {
            return Ok(Self::Unsigned);
        }
        let wants_instance = is_on(INSTANCE_ROLE) || is_set("AWS_METADATA_ENDPOINT");
        let takes_profile = !wants_instance
            && ["aws_access_key_id", "credential_process"]
                .iter()
                .any(|key| settings.in_profile(key).is_some());
        for names in [&KEYS[..], &WEB_IDENTITY, &TASK, &POD] {
            let source = if names == KEYS { Self::Variables } else { Self::Role };
            match (names.iter().find(|it| is_set(it)), names.iter().find(|it| !is_set(it))) {
                (None, _) => {}
                (Some(_), None) => return Ok(source),
                // Scripts set it for purposes of their own.
                (Some(&"AWS_ROLE_ARN"), _)
                    if takes_profile || is_set(TASK[0]) || is_set(POD[0]) => {}
                (Some(set), Some(unset)) => {
                    bail!("{set} is set, and {unset} is not. Set both, or neither")
                }
            }
        }
        ensure!(
            takes_profile || !is_set("AWS_CONTAINER_AUTHORIZATION_TOKEN"),
            "AWS_CONTAINER_AUTHORIZATION_TOKEN is set, and {} is not. Set that with {}, or unset it",
            POD[0],
            POD[1]
        );
        ensure!(
            takes_profile || wants_instance,
            "there are no credentials for S3. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or \
             AWS_PROFILE to a profile with keys or a credential_process, {INSTANCE_ROLE}=1 on EC2, \
             or AWS_SKIP_SIGNATURE=true for a public bucket"
        );
        Ok(if takes_profile { Self::Profile } else { Self::InstanceRole })
    }
}

pub fn keys_in_variables(settings: &Settings) -> Result<AwsCredential> {
    let [id, secret] = KEYS.map(|name| settings.variable(name).unwrap_or_default());
    let token = settings.variable("AWS_SESSION_TOKEN").or(settings.variable("AWS_TOKEN"));
    checked(id, secret, token).context("in AWS_ACCESS_KEY_ID or AWS_SESSION_TOKEN")
}

/// A profile's keys, which are read again whenever the server turns them down.
pub struct ProfileKeys(Mutex<Arc<AwsCredential>>);

impl ProfileKeys {
    pub async fn new(settings: Settings) -> Result<Self> {
        Ok(Self(Mutex::new(Arc::new(keys_in_profile(&settings).await?))))
    }

    pub async fn current(&self) -> Arc<AwsCredential> {
        self.0.lock().await.clone()
    }

    /// Whether there are now other keys than the `refused` ones.
    pub async fn renew(&self, refused: &AwsCredential) -> Result<bool> {
        let mut keys = self.0.lock().await;
        if **keys == *refused {
            *keys = Arc::new(keys_in_profile(&Settings::load()?).await?);
        }
        Ok(**keys != *refused)
    }
}

impl std::fmt::Debug for ProfileKeys {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("ProfileKeys")
    }
}

#[async_trait::async_trait]
impl CredentialProvider for ProfileKeys {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        Ok(self.current().await)
    }
}

async fn keys_in_profile(settings: &Settings) -> Result<AwsCredential> {
    let get = |key| settings.in_profile(key);
    let keys = match (get("aws_access_key_id"), get("aws_secret_access_key")) {
        (Some(id), Some(secret)) => checked(id, secret, get("aws_session_token")),
        _ => match get("credential_process") {
            Some(command) => keys_from_process(command).await,
            None => Err(anyhow::anyhow!("give both aws_access_key_id and aws_secret_access_key")),
        },
    };
    keys.with_context(|| format!("in the AWS profile {:?}", settings.profile_name))
}

/// Nothing that the command prints is shown, since any of it may be secret.
async fn keys_from_process(command: &str) -> Result<AwsCredential> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Printed {
        access_key_id: String,
        secret_access_key: String,
        session_token: Option<String>,
    }
    // On Windows a backslash parts folders, and escapes nothing.
    let command = if cfg!(windows) { command.replace('\\', r"\\") } else { command.into() };
    let words = shlex::split(&command).unwrap_or_default();
    let (program, arguments) = words.split_first().context("close credential_process's quotes")?;
    let mut process = tokio::process::Command::new(program);
    let output = process.args(arguments).stdin(Stdio::null()).kill_on_drop(true).output();
    let output = (tokio::time::timeout(PROCESS_DEADLINE, output).await.ok())
        .with_context(|| format!("its credential_process, {program}, does not end"))?
        .with_context(|| format!("cannot run its credential_process, {program}"))?;
    let printed = serde_json::from_slice::<Printed>(&output.stdout).ok();
    let keys = printed.filter(|_| output.status.success()).with_context(|| {
        let status = output.status;
        format!("its credential_process, {program}, gave no keys ({status}). Run it to see why")
    })?;
    let token = keys.session_token.as_deref().filter(|token| !token.is_empty());
    checked(&keys.access_key_id, &keys.secret_access_key, token)
}

/// The id and the token go into headers, which cannot hold just anything.
fn checked(id: &str, secret: &str, token: Option<&str>) -> Result<AwsCredential> {
    ensure!(
        id.bytes().chain(token.unwrap_or_default().bytes()).all(|byte| byte.is_ascii_graphic()),
        "a key holds a space, a line break or a letter that is not ASCII. Remove it"
    );
    Ok(AwsCredential { key_id: id.into(), secret_key: secret.into(), token: token.map(Into::into) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::tests::settings;

    const PROFILE: &str = "[default]\naws_access_key_id = a\naws_secret_access_key = b";

    /// The decision alone: no client is made, and no variable of this process is set.
    fn choice(names: &[&str], file: &str) -> Result<Source> {
        let variables: String = names.iter().map(|name| format!("{name}=1 ")).collect();
        Source::choose(&settings(&variables, file)?)
    }

    #[test]
    fn half_a_set_of_variables_never_leads_to_the_instances_role() {
        for [first, second] in [KEYS, WEB_IDENTITY, POD] {
            for (set, unset) in [(first, second), (second, first)] {
                for (names, file) in [(&[set][..], ""), (&[set, INSTANCE_ROLE], PROFILE)] {
                    let refusal = choice(names, file).unwrap_err().to_string();
                    assert!(refusal.starts_with(&format!("{set} is set, and {unset} is not")));
                }
            }
            let empty = settings(&format!("{first}=1 {second}="), PROFILE).unwrap();
            assert!(Source::choose(&empty).is_err());
        }
        assert!(choice(&[POD[0], "AWS_CONTAINER_AUTHORIZATION_TOKEN"], "").is_err());
        assert!(choice(&[INSTANCE_ROLE, "AWS_CONTAINER_AUTHORIZATION_TOKEN"], "").is_err());
    }

    #[test]
    fn a_whole_set_is_taken_before_the_profile_and_the_instance_only_if_asked_for() {
        for (names, source) in [
            (&[KEYS[0], KEYS[1], WEB_IDENTITY[0]][..], Source::Variables),
            (&WEB_IDENTITY, Source::Role),
            (&TASK, Source::Role),
            (&[POD[0], POD[1], INSTANCE_ROLE], Source::Role),
            (&[INSTANCE_ROLE], Source::InstanceRole),
            (&["AWS_ROLE_ARN"], Source::Profile),
            (&["AWS_SKIP_SIGNATURE"], Source::Unsigned),
        ] {
            assert_eq!(choice(names, PROFILE).unwrap(), source, "{names:?}");
        }
        assert!(choice(&[], "").unwrap_err().to_string().contains("no credentials"));
    }
}
