//! Against a stand-in for the hub, on loopback.

mod cache;
mod network;

use std::collections::HashMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use coord_import::Hub;
use ring::digest::{SHA256, digest};

use crate::{Weights, assert_fails, convert, convert_with, fixture};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const PART: &str = "model-1.safetensors";

#[derive(Default)]
struct Site {
    /// Whole answers, by path.
    answers: HashMap<String, Vec<u8>>,
    /// Given first, one to a request, whatever it asks for.
    interruptions: Vec<Vec<u8>>,
    requests: Vec<String>,
}

struct Server {
    url: String,
    site: Arc<Mutex<Site>>,
}

fn answer(status: &str, headers: &str, body: &[u8]) -> Vec<u8> {
    let size = body.len();
    let head = format!(
        "HTTP/1.1 {status}\r\n{headers}connection: close\r\ncontent-length: {size}\r\n\r\n"
    );
    [head.as_bytes(), body].concat()
}

impl Server {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let site = Arc::<Mutex<Site>>::default();
        let served = site.clone();
        std::thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let request =
                    lines.take_while(|line| !line.is_empty()).collect::<Vec<_>>().join("\n");
                let mut site = served.lock().unwrap();
                let found = site.interruptions.pop().or_else(|| {
                    site.answers.get(request.split(' ').nth(1).unwrap_or_default()).cloned()
                });
                let mut reply = found.unwrap_or(answer("404 Not Found", "", b""));
                if request.starts_with("HEAD") {
                    reply
                        .truncate(reply.windows(4).position(|end| end == b"\r\n\r\n").unwrap() + 4);
                }
                let _ = stream.write_all(&reply);
                site.requests.push(request);
            }
        });
        Self { url, site }
    }

    fn serve(&self, path: &str, answer: Vec<u8>) {
        self.site.lock().unwrap().answers.insert(path.into(), answer);
    }

    fn take_requests(&self) -> Vec<String> {
        std::mem::take(&mut self.site.lock().unwrap().requests)
    }
}

/// A hub with the model `owner/model`, one file of which is at another address.
struct Rig {
    hub: Server,
    storage: Server,
    home: tempfile::TempDir,
}

impl Rig {
    fn new() -> Self {
        let (hub, storage) = (Server::start(), Server::start());
        let file = |name: &str| fs::read(fixture("sharded").join(name)).unwrap();
        let path = |name: &str| format!("/owner/model/resolve/{COMMIT}/{name}");
        let moved = format!("x-repo-commit: {COMMIT}\r\nlocation: {}\r\n", path("config.json"));
        hub.serve("/owner/model/resolve/main/config.json", answer("307 Moved", &moved, b""));
        hub.serve(&path("config.json"), answer("200 OK", "", b"{}"));
        for name in ["model.safetensors.index.json", "model-2.safetensors"] {
            hub.serve(&path(name), answer("200 OK", "", &file(name)));
        }
        let hash = digest(&SHA256, &file(PART));
        let hash: String = hash.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        let moved = format!("x-linked-etag: \"{hash}\"\r\nlocation: {}/blob\r\n", storage.url);
        hub.serve(&path(PART), answer("302 Found", &moved, b""));
        storage.serve("/blob", answer("200 OK", "", &file(PART)));
        Self { hub, storage, home: tempfile::tempdir().unwrap() }
    }

    fn cache(&self) -> PathBuf {
        self.home.path().join("hub/models--owner--model")
    }

    fn client(&self, more: &[(&str, &str)]) -> Hub {
        let own =
            [("HF_ENDPOINT", &*self.hub.url), ("HF_HOME", self.home.path().to_str().unwrap())];
        let variables: HashMap<_, _> = own.iter().chain(more).copied().collect();
        Hub::new(|name| variables.get(name).map(|v| v.to_string()))
    }

    fn fetch(&self, name: &str, more: &[(&str, &str)]) -> Result<Weights> {
        convert_with(Path::new(name), &self.client(more))
    }
}

#[test]
fn a_model_is_downloaded_once_into_the_shared_cache_and_only_the_hub_sees_the_token() {
    let (rig, expected) = (Rig::new(), convert(&fixture("sharded")).unwrap());
    assert_eq!(rig.fetch("owner/model", &[("HF_TOKEN", "word")]).unwrap(), expected);
    assert!(rig.hub.take_requests().iter().all(|request| request.contains("Bearer word")));
    assert!(!rig.storage.take_requests()[0].contains("word"));
    let cache = rig.cache();
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), COMMIT);
    assert!(cache.join("snapshots").join(COMMIT).join(PART).is_file());

    assert_eq!(rig.fetch("owner/model", &[]).unwrap(), expected);
    assert!(rig.hub.take_requests().iter().all(|request| !request.contains(".safetensors")));
    assert_eq!(rig.fetch("owner/model", &[("HF_HUB_OFFLINE", "1")]).unwrap(), expected);
    assert!(rig.hub.take_requests().is_empty());
    let vocabulary = format!("/owner/model/resolve/{COMMIT}/vocab.txt");
    rig.hub.serve(&vocabulary, answer("503 Busy", "retry-after: 0\r\n", b""));
    assert_eq!(rig.fetch("owner/model", &[]).unwrap(), expected);
    rig.hub.serve(
        "/owner/model/resolve/main/config.json",
        answer("503 Busy", "retry-after: 0\r\n", b""),
    );
    assert_eq!(rig.fetch("owner/model", &[]).unwrap(), expected);
}

#[test]
fn a_download_that_is_cut_short_or_altered_is_not_kept() {
    let (rig, part) = (Rig::new(), fs::read(fixture("sharded").join(PART)).unwrap());
    let whole = answer("200 OK", "", &part);
    rig.storage.serve("/blob", whole[..whole.len() - 1].into());
    assert_fails(rig.fetch("owner/model", &[]), &["cannot download", PART]);
    rig.storage.serve("/blob", answer("200 OK", "", &part[1..]));
    assert_fails(rig.fetch("owner/model", &[]), &["SHA-256"]);
    assert_fails(rig.fetch("owner/model", &[("HF_HUB_OFFLINE", "1")]), &["no whole copy"]);
    rig.storage.serve("/blob", whole);
    assert_eq!(rig.fetch("owner/model", &[]).unwrap(), convert(&fixture("sharded")).unwrap());
}

#[test]
fn an_unknown_name_is_refused_and_a_mistyped_path_is_not_sent() {
    let rig = Rig::new();
    for path in ["bert_model.ckpt", "./model", "../weights", "a/b/c", "job/final", "src/model"] {
        assert_fails(rig.fetch(path, &[]), &["no such file or folder"]);
    }
    assert!(rig.hub.take_requests().is_empty());
    assert_fails(rig.fetch("owner/other", &[]), &["no model owner/other", "HF_TOKEN"]);
}

#[test]
fn weights_in_the_cache_are_not_downloaded_again() {
    let (rig, expected) = (Rig::new(), convert(&fixture("sharded")).unwrap());
    rig.fetch("owner/model", &[]).unwrap();
    rig.storage.serve("/blob", answer("200 OK", "", b"not to be read"));

    // A later commit with the same files.
    let later = COMMIT.replace('0', "f");
    let answers = rig.hub.site.lock().unwrap().answers.clone();
    for (path, answer) in answers {
        rig.hub.serve(&path.replace(COMMIT, &later), answer);
    }
    let main = "/owner/model/resolve/main/config.json";
    rig.hub.serve(main, answer("200 OK", &format!("x-repo-commit: {later}\r\n"), b"{}"));
    assert_eq!(rig.fetch("owner/model", &[]).unwrap(), expected);
    let cache = rig.cache();
    assert_eq!(fs::read_to_string(cache.join("refs/main")).unwrap(), later);

    // A mirror that names no commit, and has the weights in a better format than the cache.
    rig.hub.serve(main, answer("200 OK", "", b"{}"));
    rig.hub.take_requests();
    assert_eq!(rig.fetch("owner/model", &[]).unwrap(), expected);
    assert!(rig.hub.take_requests().iter().all(|request| !request.contains(".safetensors")));
}

#[test]
fn a_tokenizer_comes_without_the_weights() {
    let rig = Rig::new();
    let find = |name: &str, more: &[_]| rig.client(more).tokenizer(Path::new(name));
    assert_eq!(find("src", &[]).unwrap(), Path::new("src"));
    for path in ["out/vocab.txt", "tokenizer.json", "spiece.model", "src/tokenizer", "./bert"] {
        assert_fails(find(path, &[]), &["no such file or folder"]);
    }
    assert!(rig.hub.take_requests().is_empty());
    assert_fails(find("owner/model", &[]), &["has no tokenizer"]);

    for name in ["vocab.txt", "added_tokens.json"] {
        let path = format!("/owner/model/resolve/{COMMIT}/{name}");
        rig.hub.serve(&path, answer("200 OK", "", name.as_bytes()));
    }
    let folder = find("owner/model", &[]).unwrap();
    let mut names: Vec<_> =
        fs::read_dir(&folder).unwrap().map(|it| it.unwrap().file_name()).collect();
    names.sort();
    assert_eq!(names, ["added_tokens.json", "config.json", "vocab.txt"]);
    assert_eq!(find("owner/model", &[("HF_HUB_OFFLINE", "1")]).unwrap(), folder);
    assert_fails(rig.fetch("owner/model", &[("HF_HUB_OFFLINE", "1")]), &["no whole copy"]);

    // One that is published without a model.
    let commit = format!("x-repo-commit: {COMMIT}\r\n");
    for revision in ["main", COMMIT] {
        let path = format!("/owner/words/resolve/{revision}/tokenizer.json");
        rig.hub.serve(&path, answer("200 OK", &commit, b"{}"));
    }
    assert!(find("owner/words", &[]).unwrap().join("tokenizer.json").is_file());
}
