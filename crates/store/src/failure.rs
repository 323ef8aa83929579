//! Says what went wrong in our own words. A server's answer may quote the request's credentials,
//! and a request's address may hold a token, so no more than a code is taken from either.

use anyhow::{Chain, anyhow};
use object_store::client::HttpError;

use crate::Url;

const CHECK_KEYS: &str = "Check the credentials, and what they may do in this bucket";

/// The server cannot be reached, is in trouble, or waits for renewed keys. That may pass.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Unavailable(String);

/// The server lacks this call, or does not allow it with these credentials.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refused(String);

/// What a server has said to a request. The library's errors hold it only as text.
pub struct Answer {
    /// Empty if there was no answer.
    status: String,
    /// S3's name for the error, or else the status.
    code: String,
}

impl Answer {
    pub fn of(error: &object_store::Error) -> Self {
        let text = error.to_string();
        let status = word_after(&text, "status code: ").unwrap_or_default();
        Self { status: status.into(), code: word_after(&text, "<Code>").unwrap_or(status).into() }
    }

    /// S3 gives these the status 400, though the same request may well succeed.
    pub fn asks_for_retry(&self) -> bool {
        ["RequestTimeout", "RequestTimeoutException", "PriorRequestNotComplete"]
            .contains(&&*self.code)
    }

    pub fn may_be_about_keys(&self) -> bool {
        matches!(&*self.status, "400" | "401" | "403")
    }

    fn is_trouble(&self) -> bool {
        self.asks_for_retry()
            || matches!(&*self.code, "InternalError" | "SlowDown")
            || matches!(&*self.status, "408" | "429")
            || (self.status.starts_with('5') && self.status != "501")
    }
}

pub fn explain(url: &Url, error: &object_store::Error, are_keys_renewable: bool) -> anyhow::Error {
    use object_store::Error::{InvalidPath, NotFound, Precondition};
    let answer = Answer::of(error);
    let unavailable = |cause: &str| {
        let advice = "Check that it runs, and AWS_ENDPOINT_URL";
        Unavailable(format!("{url}: the server is unavailable ({cause}). {advice}")).into()
    };
    let is_redirected = || error.to_string().contains("redirect without LOCATION");
    match (error, &*answer.status, &*answer.code) {
        (.., "NoSuchBucket") => {
            anyhow!("{url}: there is no such bucket. Check its name, or create it")
        }
        (.., "NoSuchUpload") => anyhow!("{url}: the server has dropped the upload. Try again"),
        (NotFound { .. }, ..) => anyhow!("{url}: there is no such object"),
        (Precondition { .. }, ..) => anyhow!("{url} changed while it was read. Try again"),
        (InvalidPath { .. }, ..) => {
            anyhow!("{url} holds a key with an empty or unprintable part. Rename that object")
        }
        (.., code) if code.contains("Expired") || code == "TokenRefreshRequired" => {
            let fact = format!("{url}: the credentials have expired ({code})");
            match are_keys_renewable {
                true => Unavailable(format!("{fact}. Renew them, and they are read again")).into(),
                false => anyhow!(
                    "{fact}. Set new ones. Those of a profile or a role can be renewed while a job runs"
                ),
            }
        }
        (.., "RequestTimeTooSkewed") => {
            anyhow!("{url}: this machine's clock is far from the server's. Set it right")
        }
        (_, "401" | "403", code) => {
            Refused(format!("{url}: access is denied ({code}). {CHECK_KEYS}")).into()
        }
        (.., code) if is_redirected() || code.contains("Authorization") => {
            anyhow!("{url}: the bucket is in another region. Set AWS_REGION to its own")
        }
        (.., code) if answer.is_trouble() => unavailable(code),
        (_, "405" | "501", code) => {
            Refused(format!("{url}: the server lacks this call ({code})")).into()
        }
        (.., "") => match root_cause(error) {
            cause if cause.starts_with("invalid peer certificate") => anyhow!(
                "{url}: the server's certificate is not accepted ({cause}). Check the endpoint's name, and give its authority's certificate as AWS_CA_BUNDLE"
            ),
            cause if cause.starts_with("received corrupt message") => {
                anyhow!("{url}: the server does not speak HTTPS. Check AWS_ENDPOINT_URL")
            }
            cause if Chain::new(error).any(|it| it.is::<HttpError>()) => unavailable(&cause),
            cause => anyhow!(
                "{url}: the request failed ({cause}). Check that AWS_ENDPOINT_URL names an S3 server, and the credentials"
            ),
        },
        (.., code) => {
            Refused(format!("{url}: the server refuses the request ({code}). {CHECK_KEYS}")).into()
        }
    }
}

fn word_after<'a>(text: &'a str, mark: &str) -> Option<&'a str> {
    let rest = text.split_once(mark)?.1;
    rest.split(|it: char| !it.is_ascii_alphanumeric()).next().filter(|word| word.len() < 64)
}

/// Up to where an address or a document might begin.
fn root_cause(error: &object_store::Error) -> String {
    let text = Chain::new(error).last().unwrap_or(error).to_string();
    text.split(['<', '{', '?', '/', '\n']).next().unwrap_or_default().trim().into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_may_pass_is_an_outage_and_nothing_that_a_server_quotes_is_shown() {
        let url = Url::parse("s3://b/k").unwrap().unwrap();
        for (text, shown, may_pass) in [
            (
                "status code: 400 Bad Request: <Error><Code>ExpiredToken</Code><Token-0>SECRET</Token-0>",
                "expired (ExpiredToken)",
                false,
            ),
            ("status code: 403 Forbidden: SECRET", "denied (403)", false),
            ("status code: 501 Not Implemented: SECRET", "lacks this call", false),
            ("status code: 400 Bad Request: <Code>RequestTimeout</Code>", "RequestTimeout", true),
            ("status code: 503 Service Unavailable: <Code>SlowDown</Code>SECRET", "SlowDown", true),
            ("Failed to read token file '/SECRET'", "Failed to read token file", false),
            ("no answer from https://sts.test/?WebIdentityToken=SECRET", "no answer", false),
        ] {
            let error = object_store::Error::Generic { store: "S3", source: text.into() };
            let error = explain(&url, &error, false);
            let message = format!("{error:#}");
            assert!(message.contains(shown) && !message.contains("SECRET"), "{message}");
            assert_eq!(error.is::<Unavailable>(), may_pass, "{message}");
        }
    }
}
