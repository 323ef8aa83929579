//! Says what went wrong in our own words. A server's answer may quote the request's credentials,
//! and a request's address may hold a token, so no more than a code is taken from either.

use std::error::Error;
use std::fmt;

use anyhow::anyhow;

use crate::Url;

const CHECK_KEYS: &str = "Check the credentials, and what they may do in this bucket";

/// The server cannot be reached or is in trouble, which may pass.
#[derive(Debug)]
pub struct Unavailable(String);

impl fmt::Display for Unavailable {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl Error for Unavailable {}

pub fn explain(url: &Url, error: &object_store::Error) -> anyhow::Error {
    use object_store::Error::{
        InvalidPath, NotFound, PermissionDenied, Precondition, Unauthenticated,
    };
    let text = error.to_string();
    let code = word_after(&text, "<Code>");
    let status = word_after(&text, "status code: ").unwrap_or_default();
    let shown = code.unwrap_or(status);
    match (error, status, shown) {
        (_, _, "NoSuchBucket") => {
            anyhow!("{url}: there is no such bucket. Check its name, or create it")
        }
        (NotFound { .. }, ..) => anyhow!("{url}: there is no such object"),
        (Precondition { .. }, ..) => anyhow!("{url} changed while it was read. Try again"),
        (InvalidPath { .. }, ..) => {
            anyhow!("{url} holds a key with an empty or unprintable part. Rename that object")
        }
        (PermissionDenied { .. } | Unauthenticated { .. }, ..) | (_, "401" | "403", _) => {
            anyhow!("{url}: access is denied ({shown}). {CHECK_KEYS}")
        }
        _ if text.contains("redirect without LOCATION") || shown.contains("Authorization") => {
            anyhow!("{url}: the bucket is in another region. Set AWS_REGION to its own")
        }
        _ if status.starts_with('4') && !matches!(status, "408" | "429") => {
            anyhow!("{url}: the server refuses the request ({shown}). {CHECK_KEYS}")
        }
        _ => {
            let cause = if shown.is_empty() { root_cause(error) } else { shown.into() };
            Unavailable(format!(
                "{url}: the server is unavailable ({cause}). Check that it runs, and AWS_ENDPOINT_URL"
            ))
            .into()
        }
    }
}

fn word_after<'a>(text: &'a str, mark: &str) -> Option<&'a str> {
    let rest = text.split_once(mark)?.1;
    rest.split(|it: char| !it.is_ascii_alphanumeric()).next().filter(|word| word.len() < 64)
}

/// Up to where an address or a document might begin.
fn root_cause(error: &(dyn Error + 'static)) -> String {
    let deepest = std::iter::successors(Some(error), |&error| error.source()).last();
    let text = deepest.unwrap_or(error).to_string();
    text.split(['<', '{', '?', '/', '\n']).next().unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_that_a_server_quotes_is_shown() {
        let url = Url::parse("s3://b/k").unwrap().unwrap();
        for (text, shown, may_pass) in [
            (
                "status code: 400 Bad Request: <Error><Code>ExpiredToken</Code><Token-0>SECRET</Token-0>",
                "(ExpiredToken)",
                false,
            ),
            ("status code: 403 Forbidden: SECRET", "denied (403)", false),
            ("status code: 503 Service Unavailable: <Code>SlowDown</Code>SECRET", "SlowDown", true),
            ("error sending to https://sts.test/?WebIdentityToken=SECRET", "error sending", true),
        ] {
            let error = object_store::Error::Generic { store: "S3", source: text.into() };
            let error = explain(&url, &error);
            let message = format!("{error:#}");
            assert!(message.contains(shown) && !message.contains("SECRET"), "{message}");
            assert_eq!(error.is::<Unavailable>(), may_pass, "{message}");
        }
    }
}
