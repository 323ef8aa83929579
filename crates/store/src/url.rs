//! `s3://bucket/key`.

use std::ffi::OsStr;
use std::fmt;

use anyhow::{Result, bail, ensure};
use object_store::path::Path as Key;

const SCHEME: &str = "s3://";

/// An object, or the folder of those whose keys start with its own and a slash.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Url {
    pub(crate) bucket: String,
    pub(crate) key: Key,
}

impl Url {
    pub fn is_one(name: impl AsRef<OsStr>) -> bool {
        name.as_ref().as_encoded_bytes().starts_with(SCHEME.as_bytes())
    }

    /// `None` for a path. Other stores' URLs are refused, lest they become folders named `gs:`.
    pub fn parse(name: impl AsRef<OsStr>) -> Result<Option<Self>> {
        let text = name.as_ref().to_string_lossy();
        let Some(rest) = text.strip_prefix(SCHEME) else {
            let scheme = text.split_once("://").map(|(scheme, _)| scheme);
            // One letter is a drive.
            let scheme = scheme.filter(|scheme| scheme.len() != 1);
            match scheme.filter(|scheme| scheme.chars().all(|it| it.is_ascii_alphanumeric())) {
                Some(scheme) => bail!(
                    "{scheme}:// is not supported. Use a path, or s3:// with AWS_ENDPOINT_URL set to a server that speaks S3"
                ),
                None => return Ok(None),
            }
        };
        let (bucket, key) = rest.split_once('/').unwrap_or((rest, ""));
        // The URL is not shown, since what is wrong with it may be a password.
        ensure!(
            !bucket.is_empty()
                && bucket.chars().all(|it| it.is_ascii_alphanumeric() || ".-_".contains(it)),
            "an s3:// URL starts with a bucket's name, of letters, digits, dots and dashes. Give the server in AWS_ENDPOINT_URL, and keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        );
        let Ok(key) = Key::parse(key) else {
            bail!("{text:?} has a part that is empty, a dot or two, or unprintable. Remove it")
        };
        Ok(Some(Self { bucket: bucket.into(), key }))
    }

    /// `name` may hold slashes.
    pub fn join(&self, name: &str) -> Result<Self> {
        let key = self.key.parts().chain(Key::parse(name)?.parts()).collect();
        Ok(Self { bucket: self.bucket.clone(), key })
    }

    pub fn bucket(&self) -> &str {
        &self.bucket
    }

    /// The folder that holds it. That of a bucket is itself.
    pub fn parent(&self) -> Self {
        let parts = self.key.parts().count().saturating_sub(1);
        Self { bucket: self.bucket.clone(), key: self.key.parts().take(parts).collect() }
    }

    pub fn file_name(&self) -> &str {
        self.key.filename().unwrap_or_default()
    }

    /// What is left of its key after `folder`'s, if it lies in there.
    pub fn below(&self, folder: &Self) -> Option<&str> {
        let rest = self.key.as_ref().strip_prefix(folder.key.as_ref())?;
        if folder.key.as_ref().is_empty() { Some(rest) } else { rest.strip_prefix('/') }
    }
}

impl fmt::Display for Url {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let slash = if self.key.as_ref().is_empty() { "" } else { "/" };
        write!(formatter, "{SCHEME}{}{slash}{}", self.bucket, self.key)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(text: &str) -> Url {
        Url::parse(text).unwrap().unwrap()
    }

    #[test]
    fn keys_keep_their_spelling_and_folders_their_bounds() {
        let folder = url("s3://b/语料 100%/");
        let file = folder.join("x/y+z.tfrecord").unwrap();
        assert_eq!(file.to_string(), "s3://b/语料 100%/x/y+z.tfrecord");
        assert_eq!((file.below(&folder), file.parent().parent()), (Some("x/y+z.tfrecord"), folder));
        assert_eq!(url("s3://b/job-2/x").below(&url("s3://b/job")), None);
        assert_eq!(url("s3://b/x").below(&url("s3://b")), Some("x"));
        assert_eq!(Url::parse("./a://b").unwrap(), None);
        assert_eq!(Url::parse("C://jobs").unwrap(), None);
    }

    #[test]
    fn a_wrong_url_is_refused_without_showing_a_password() {
        for text in ["s3://", "s3://me:hunter2@b/x", "s3://b/../x", "s3://b/x//y", "gs://b/x"] {
            let error = Url::parse(text).expect_err(text).to_string();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }
}
