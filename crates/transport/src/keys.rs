//! A cluster's keys: one authority, which signs a client certificate for coordinators and a server
//! certificate for workers, and is then thrown away. TLS checks that difference of purpose, so a
//! worker's key cannot command another worker.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use coord_os::files::{cannot_read, cannot_write, create_private, rename};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use serde::{Deserialize, Serialize};
use time::{Duration, OffsetDateTime};

const AUTHORITY_FILE: &str = "ca.pem";
pub const DEFAULT_KEY_DAYS: u16 = 3653;
/// Where a renewal leaves the keys that it replaces.
const PREVIOUS_FOLDER: &str = "previous";
const ROLES: [Role; 2] = [Role::Coordinator, Role::Worker];
/// Certificates are dated back by this much, for hosts whose clocks are behind.
const CLOCK_SLACK: Duration = Duration::days(7);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Coordinator,
    Worker,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Coordinator => "coordinator",
            Self::Worker => "worker",
        }
    }

    /// Hosts are known by the key that they hold, not by their names, so all share this one.
    pub(crate) fn subject(self) -> String {
        format!("coord-{}", self.name())
    }

    fn certificate_file(self) -> String {
        format!("{}.pem", self.name())
    }

    fn key_file(self) -> String {
        format!("{}.key", self.name())
    }
}

/// One role's part of a cluster's keys, in PEM.
#[derive(Clone, Serialize, Deserialize)]
pub struct Keys {
    pub(crate) authority: String,
    pub(crate) certificate: String,
    pub(crate) key: String,
    pub folder: PathBuf,
}

impl Keys {
    /// `folder` is what [`create_keys`] made, or the part of it for `role`.
    pub fn load(folder: &Path, role: Role) -> Result<Self> {
        let name = role.name();
        let part = folder.join(name);
        let part = if part.is_dir() { part } else { folder.to_owned() };
        ensure!(
            part.join(role.key_file()).try_exists().unwrap_or(true),
            "{} holds no {name} key. Make a cluster's keys once with `coord keys DIR`, and give \
             --keys a copy of DIR/{name}",
            folder.display()
        );
        let read = |file: &str| {
            let path = part.join(file);
            fs::read_to_string(&path).with_context(|| cannot_read(&path))
        };
        let keys = Self {
            authority: read(AUTHORITY_FILE)?,
            certificate: read(&role.certificate_file())?,
            key: read(&role.key_file())?,
            folder: part,
        };
        keys.check_expiry()?;
        Ok(keys)
    }

    /// The name and the text of each file that holds them.
    pub fn files(&self, role: Role) -> [(String, &str); 3] {
        [
            (AUTHORITY_FILE.into(), &self.authority),
            (role.certificate_file(), &self.certificate),
            (role.key_file(), &self.key),
        ]
    }

    pub(crate) fn damaged(&self) -> String {
        format!("the keys in {} are damaged. Copy them there again", self.folder.display())
    }
}

/// Makes `folder/coordinator` and `folder/worker`. Existing keys are never replaced.
pub fn create_keys(folder: &Path, days: u16) -> Result<()> {
    if let Some(taken) =
        ROLES.iter().map(|role| folder.join(role.name())).find(|part| part.exists())
    {
        bail!(
            "{} exists, and workers may rely on it. Name a new folder, or add --renew",
            taken.display()
        );
    }
    let authority_key = KeyPair::generate()?;
    let mut authority =
        dated_params(&format!("coord cluster {}", uuid::Uuid::new_v4()), vec![], days)?;
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let authority_pem = authority.self_signed(&authority_key)?.pem();
    let issuer = Issuer::new(authority, authority_key);
    for role in ROLES {
        let key = KeyPair::generate()?;
        let mut params = dated_params(&role.subject(), vec![role.subject()], days)?;
        params.use_authority_key_identifier_extension = true;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![match role {
            Role::Coordinator => ExtendedKeyUsagePurpose::ClientAuth,
            Role::Worker => ExtendedKeyUsagePurpose::ServerAuth,
        }];
        let part = folder.join(role.name());
        fs::create_dir_all(&part).with_context(|| format!("cannot create {}", part.display()))?;
        write_private(&part.join(AUTHORITY_FILE), &authority_pem)?;
        write_private(
            &part.join(role.certificate_file()),
            &params.signed_by(&key, &issuer)?.pem(),
        )?;
        write_private(&part.join(role.key_file()), &key.serialize_pem())?;
    }
    Ok(())
}

/// Replaces the keys in `folder`, and keeps the old ones in a folder within it, which it returns.
/// The authority is new too, so the old keys cannot command a worker that has the new.
pub fn renew_keys(folder: &Path, days: u16) -> Result<PathBuf> {
    ensure!(
        ROLES.iter().all(|role| folder.join(role.name()).is_dir()),
        "{} is not a folder that `coord keys` made. Name that, or leave out --renew",
        folder.display()
    );
    let unwritable = || format!("cannot replace the keys in {}", folder.display());
    let draft = tempfile::tempdir_in(folder).with_context(unwritable)?;
    create_keys(draft.path(), days)?;
    let previous = (1u32..)
        .map(|number| folder.join(format!("{PREVIOUS_FOLDER}-{number}")))
        .find(|previous| !previous.exists())
        .with_context(unwritable)?;
    fs::create_dir(&previous).with_context(unwritable)?;
    for (from, to) in [(folder, &*previous), (draft.path(), folder)] {
        for name in ROLES.map(Role::name) {
            rename(from.join(name), to.join(name)).with_context(unwritable)?;
        }
    }
    Ok(previous)
}

fn dated_params(common_name: &str, names: Vec<String>, days: u16) -> Result<CertificateParams> {
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name.push(DnType::CommonName, common_name);
    let now = OffsetDateTime::now_utc();
    params.not_before = now - CLOCK_SLACK;
    params.not_after = now + Duration::days(days.into());
    Ok(params)
}

fn write_private(path: &Path, text: &str) -> Result<()> {
    let file = create_private(path);
    file.and_then(|mut file| file.write_all(text.as_bytes())).with_context(|| cannot_write(path))
}

pub fn default_keys_folder() -> Result<PathBuf> {
    let config = coord_os::user::config_folder().context(
        "there is no home folder to keep keys in. Run `coord keys DIR` and pass --keys DIR",
    )?;
    Ok(config.join("coord/keys"))
}

/// The user's own keys, made on first use.
pub fn ensure_default_keys() -> Result<PathBuf> {
    let folder = default_keys_folder()?;
    create_once(&folder).with_context(|| {
        format!(
            "cannot make keys in {}. Run `coord keys DIR` and pass --keys DIR",
            folder.display()
        )
    })?;
    Ok(folder)
}

/// Programs that start together all end up with the keys of whichever renamed its own first.
fn create_once(folder: &Path) -> Result<()> {
    let has_keys = || fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some());
    if has_keys() {
        return Ok(());
    }
    let parent = folder.parent().context("it has no parent folder")?;
    fs::create_dir_all(parent)?;
    let draft = tempfile::tempdir_in(parent)?;
    create_keys(draft.path(), DEFAULT_KEY_DAYS)?;
    match fs::rename(draft.path(), folder) {
        Err(error) if !has_keys() => Err(error.into()),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn programs_that_start_together_share_one_set_of_keys() {
        let home = tempfile::tempdir().unwrap();
        let folder = home.path().join("keys");
        let authority = || {
            create_once(&folder).unwrap();
            Keys::load(&folder, Role::Worker).unwrap().authority
        };
        let seen = std::thread::scope(|scope| {
            [(); 4].map(|()| scope.spawn(authority)).map(|t| t.join().unwrap())
        });
        assert!(seen.iter().all(|authority| *authority == seen[0]));
        assert_eq!(fs::read_dir(home.path()).unwrap().count(), 1);
    }
}
