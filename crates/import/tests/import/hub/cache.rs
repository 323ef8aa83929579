//! What is downloaded, and what other clients then find in the cache.

use std::fs;
use std::path::Path;

use coord_import::Pretrained;

use super::{COMMIT, PART, Rig, answer};
use crate::{assert_fails, convert, fixture};

fn address(name: &str) -> String {
    format!("/owner/model/resolve/{COMMIT}/{name}")
}

#[test]
fn a_file_is_marked_as_absent_only_on_the_hubs_own_word() {
    let rig = Rig::new();
    let certain = format!("x-error-code: EntryNotFound\r\nx-repo-commit: {COMMIT}\r\n");
    rig.hub.serve(&address("vocab.txt"), answer("404 Not Found", &certain, b""));
    let moved = format!("x-repo-commit: {COMMIT}\r\nlocation: {}/gone\r\n", rig.storage.url);
    rig.hub.serve(&address("tokenizer.json"), answer("302 Found", &moved, b""));
    assert_fails(rig.fetch("owner/model", &[]), &["tokenizer.json", "404", "Try again"]);

    rig.hub.serve(&address("tokenizer.json"), answer("404 Not Found", "", b""));
    rig.fetch("owner/model", &[]).unwrap();
    let marks = rig.cache().join(".no_exist").join(COMMIT);
    let marked = || fs::read_dir(&marks).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(marked().collect::<Vec<_>>(), ["vocab.txt"]);

    // A mark that is wrong goes.
    rig.hub.serve(&address("vocab.txt"), answer("200 OK", "", b"[PAD]"));
    rig.fetch("owner/model", &[]).unwrap();
    assert_eq!(marked().count(), 0);
    assert!(rig.cache().join("snapshots").join(COMMIT).join("vocab.txt").is_file());
}

#[test]
fn a_login_page_is_not_kept_as_a_file() {
    let rig = Rig::new();
    rig.hub.serve(&address("vocab.txt"), answer("200 OK", "content-type: text/html\r\n", b"<p>"));
    assert_fails(rig.fetch("owner/model", &[]), &["a web page"]);
    assert!(!rig.cache().join("snapshots").join(COMMIT).join("vocab.txt").exists());
}

#[cfg(unix)]
#[test]
fn a_blob_that_is_a_link_into_the_shared_store_serves() {
    let (rig, expected) = (Rig::new(), convert(&fixture("sharded")).unwrap());
    rig.fetch("owner/model", &[]).unwrap();
    let blob = fs::read_dir(rig.cache().join("blobs")).unwrap().next().unwrap().unwrap().path();
    fs::rename(&blob, rig.home.path().join("hub/shared")).unwrap();
    std::os::unix::fs::symlink("../../shared", &blob).unwrap();
    rig.storage.serve("/blob", answer("200 OK", "", b"not to be read"));
    let part = rig.cache().join("snapshots").join(COMMIT).join(PART);
    for dangles in [false, true] {
        fs::remove_file(&part).unwrap();
        if dangles {
            std::os::unix::fs::symlink("../../shared", &part).unwrap();
        }
        assert_eq!(rig.fetch("owner/model", &[]).unwrap(), expected);
    }
}

#[test]
fn a_revision_may_have_slashes() {
    let (rig, expected) = (Rig::new(), convert(&fixture("sharded")).unwrap());
    let found = answer("200 OK", &format!("x-repo-commit: {COMMIT}\r\n"), b"{}");
    rig.hub.serve("/owner/model/resolve/refs%2Fpr%2F1/config.json", found);
    assert_eq!(rig.fetch("owner/model@refs/pr/1", &[]).unwrap(), expected);
    assert_eq!(fs::read_to_string(rig.cache().join("refs/refs/pr/1")).unwrap(), COMMIT);
    assert_eq!(rig.fetch("owner/model@refs/pr/1", &[("HF_HUB_OFFLINE", "1")]).unwrap(), expected);
    assert_fails(rig.fetch("owner/model@refs/../x", &[]), &["no such file or folder"]);
}

#[test]
fn nothing_is_downloaded_after_a_configuration_that_is_refused() {
    let rig = Rig::new();
    let refuse = |config: &Path| anyhow::bail!("it reads {}", fs::read_to_string(config)?);
    let found = Pretrained::find(Path::new("owner/model"), &rig.client(&[]), &refuse);
    assert_fails(found, &["it reads {}"]);
    assert!(rig.hub.take_requests().iter().all(|request| request.contains("/config.json ")));
}
