//! Reading by presigned URL, for a host that has no credentials. Such a URL is a secret, and the
//! libraries' errors quote it, so none of their words are passed on.

use std::net::IpAddr;
use std::ops::Range;
use std::sync::LazyLock;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use object_store::signer::Method;
use reqwest::{Client, StatusCode};

use crate::bucket::SILENCE;
use crate::connect::{CONNECT_DEADLINE, choose_cryptography};
use crate::credentials::Source;
use crate::runtime::start;
use crate::{Bucket, Url};

/// Each is used at once. This allows for a clock that is wrong by as much as S3 does.
const LIFETIME: Duration = Duration::from_secs(15 * 60);

static CLIENT: LazyLock<Option<Client>> = LazyLock::new(|| {
    choose_cryptography();
    let client = Client::builder().connect_timeout(CONNECT_DEADLINE).read_timeout(SILENCE);
    client.redirect(reqwest::redirect::Policy::none()).build().ok()
});

impl Bucket {
    /// A URL by which its holder can read one object for a while.
    pub fn presign(&self, url: &Url) -> Result<String> {
        let (signer, server) =
            self.signer.clone().zip(self.server.as_ref()).context("there is no server")?;
        let key = url.key.clone();
        let signed =
            start(async move { signer.signed_url(Method::GET, &key, LIFETIME).await.ok() });
        let mut signed = signed.wait().with_context(|| format!("{url} cannot be presigned"))?;
        // The library signs with the empty keys, which a server would refuse.
        if server.source == Source::Unsigned {
            signed.set_query(None);
        }
        Ok(signed.into())
    }
}

/// Whether the URL would lead another host to a server of its own.
pub fn is_on_loopback(presigned: &str) -> bool {
    let url = reqwest::Url::parse(presigned).ok();
    let host = url.as_ref().and_then(|url| url.host_str()).unwrap_or_default();
    match host.trim_matches(['[', ']']).parse::<IpAddr>() {
        Ok(address) => address.to_canonical().is_loopback() || address.is_unspecified(),
        Err(_) => host.rsplit('.').next() == Some("localhost"),
    }
}

/// One try at exactly this part of an object.
pub fn read_presigned(presigned: &str, part: Range<u64>) -> Result<Vec<u8>> {
    ensure!(!part.is_empty(), "nothing is asked for");
    let client = CLIENT.as_ref().context("this host has no certificate authorities")?;
    let range = format!("bytes={}-{}", part.start, part.end - 1);
    let request = client.get(presigned).header(reqwest::header::RANGE, range);
    let length = (part.end - part.start) as usize;
    let reading = start(async move {
        let unreachable = |_| anyhow!("the bucket cannot be reached");
        let mut answer = request.send().await.map_err(unreachable)?;
        let status = answer.status();
        ensure!(
            matches!(status, StatusCode::PARTIAL_CONTENT | StatusCode::OK),
            "the bucket answers {status}"
        );
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() <= length
            && let Some(chunk) = answer.chunk().await.map_err(unreachable)?
        {
            bytes.extend_from_slice(&chunk);
        }
        ensure!(bytes.len() == length, "the bucket sent another part than was asked for");
        Ok(bytes)
    });
    reading.wait()
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use super::*;

    fn read_from_one_that_says(answer: &'static str) -> Result<Vec<u8>> {
        let server = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/b/k?X-Amz-Signature=SECRET", server.local_addr().unwrap());
        let serving = std::thread::spawn(move || {
            let stream = server.accept().unwrap().0;
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let request: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            (&stream).write_all(answer.as_bytes()).unwrap();
            request
        });
        let read = read_presigned(&url, 2..5);
        assert!(serving.join().unwrap().contains(&"range: bytes=2-4".into()));
        read
    }

    #[test]
    fn only_the_part_is_taken_and_no_error_shows_the_url() {
        assert_eq!(read_from_one_that_says("HTTP/1.0 206 Part\r\n\r\ncde").unwrap(), b"cde");
        for (answer, phrase) in [
            ("HTTP/1.0 200 OK\r\n\r\nabcdefg", "another part"),
            ("HTTP/1.0 206 Part\r\n\r\ncd", "another part"),
            ("HTTP/1.0 403 SECRET\r\n\r\nSECRET", "403"),
            ("HTTP/1.0 307 Moved\r\nLocation: /SECRET\r\n\r\n", "307"),
            ("", "cannot be reached"),
        ] {
            let message = format!("{:?}", read_from_one_that_says(answer).unwrap_err());
            assert!(message.contains(phrase) && !message.contains("SECRET"), "{message}");
        }
    }

    #[test]
    fn a_server_on_loopback_is_told_from_others() {
        for host in ["127.0.0.2:9000", "[::1]", "localhost", "lab.localhost", "0.0.0.0"] {
            assert!(is_on_loopback(&format!("http://{host}/b/k")), "{host}");
        }
        assert!(!is_on_loopback("https://storage/b/k") && !is_on_loopback("http://10.0.0.1/b"));
    }
}
