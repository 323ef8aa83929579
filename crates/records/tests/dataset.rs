//! Opening shards with and without a manifest, and meeting damage in them.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use coord_job::{BlockId, Refusal};
use coord_records::example::Builder;
use coord_records::{
    Batch, Dataset, FRAME_BYTES, MANIFEST_FILE, Manifest, ShardWriter, TokenizerEntry, VOCAB_FILE,
    Writer, is_tfrecord, records_in,
};
use tempfile::tempdir;

/// Numbers from 1,000 to 16,000 all give records of one size.
fn features(number: i64) -> Builder {
    let mut builder = Builder::new();
    builder.int64s("n", &[number]).floats("w", &[1.0]);
    builder
}

fn record(number: i64) -> Vec<u8> {
    features(number).finish()
}

fn offset_of(index: usize) -> usize {
    index * (record(1000).len() + FRAME_BYTES)
}

fn write_plain(path: &Path, payloads: impl IntoIterator<Item = Vec<u8>>) -> PathBuf {
    let mut writer = Writer::new(Vec::new());
    payloads.into_iter().for_each(|payload| writer.write(&payload).unwrap());
    fs::write(path, writer.into_inner()).unwrap();
    path.to_owned()
}

fn write_listed(folder: &Path, numbers: Range<i64>, vocabulary: &str) -> PathBuf {
    let path = folder.join("shard");
    let mut writer = ShardWriter::create(&path).unwrap();
    let mut batch = Batch::default();
    numbers.for_each(|number| features(number).finish_into(&mut batch));
    batch.records().for_each(|record| writer.write(record).unwrap());
    fs::write(folder.join(VOCAB_FILE), vocabulary).unwrap();
    let manifest = Manifest {
        tokenizer: Some(TokenizerEntry::of_files(
            Default::default(),
            [(VOCAB_FILE, &fs::read(folder.join(VOCAB_FILE)).unwrap()[..])].into_iter(),
            true,
        )),
        shards: [("shard".to_owned(), writer.finish().unwrap())].into(),
        ..Manifest::default()
    };
    manifest.save(folder).unwrap();
    path
}

fn open(path: &Path) -> Dataset {
    Dataset::open(&[path.to_owned()]).unwrap()
}

fn refusal(paths: &[&Path]) -> String {
    let paths: Vec<_> = paths.iter().map(PathBuf::from).collect();
    Dataset::open(&paths).unwrap_err().downcast::<Refusal>().unwrap().0
}

#[track_caller]
fn assert_names(message: &str, path: &Path, offset: usize, cause: &str) {
    let place = format!("{}: byte offset {offset}: ", path.display());
    assert!(message.starts_with(&place) && message.contains(cause), "{message}");
}

#[test]
fn a_shard_is_the_same_with_and_without_its_manifest() {
    let folder = tempdir().unwrap();
    let listed = open(&write_listed(folder.path(), 1000..1600, "a"));
    let plain = open(&write_plain(&folder.path().join("copy"), (1000..1600).map(record)));
    let other = open(&write_plain(&folder.path().join("other"), (1001..1601).map(record)));
    assert_eq!(listed.spec(), plain.spec());
    assert_ne!(listed.spec().shards, other.spec().shards);
    let range = plain.spec().features["n"];
    assert_eq!((plain.spec().records(), range.min_value, range.max_value), (600, 1000, 1599));
    assert!(listed.tokenizer().is_some() && plain.tokenizer().is_none());
    let last = listed.read_block(BlockId { shard: 0, block: 2 }).unwrap();
    assert!(records_in(&last).map(Result::unwrap).eq((1512..1600).map(record)));
    assert!(listed.read_block(BlockId { shard: 0, block: 3 }).is_err());
}

#[test]
fn damage_met_after_opening_names_its_record() {
    let folder = tempdir().unwrap();
    let path = write_listed(folder.path(), 1000..1600, "a");
    let whole = fs::read(&path).unwrap();
    let mut flipped = whole.clone();
    flipped[offset_of(300) + 20] ^= 1;
    fs::write(&path, flipped).unwrap();
    // Opening succeeds, since the manifest spares it from reading.
    let dataset = open(&path);
    let fault = || format!("{:#}", dataset.read_block(BlockId { shard: 0, block: 1 }).unwrap_err());
    assert_names(&fault(), &path, offset_of(300), "checksum");
    fs::write(&path, &whole[..offset_of(400) + 15]).unwrap();
    assert_names(&fault(), &path, offset_of(400), "cut short");
    fs::write(&path, &whole[..offset_of(400)]).unwrap();
    assert_names(&fault(), &path, offset_of(400), "ends early");
    assert_eq!(open(&path).spec().records(), 400);
    write_plain(&path, (2000..2600).map(record));
    assert_names(&fault(), &path, offset_of(256), "not the ones that were indexed");
}

#[test]
fn the_first_damage_in_a_file_is_the_one_named() {
    let folder = tempdir().unwrap();
    let path = write_plain(&folder.path().join("a"), (1000..1600).map(record));
    let mut bytes = fs::read(&path).unwrap();
    bytes.pop();
    fs::write(&path, &bytes).unwrap();
    assert_names(&refusal(&[&path]), &path, offset_of(599), "cut short");
    bytes[offset_of(590) + 20] ^= 1;
    fs::write(&path, &bytes).unwrap();
    assert_names(&refusal(&[&path]), &path, offset_of(590), "checksum");
}

#[test]
fn records_with_other_features_are_refused() {
    let folder = tempdir().unwrap();
    let lacking = Builder::new().int64s("n", &[1]).finish();
    let whole = write_plain(&folder.path().join("whole"), [record(1000)]);
    let path = folder.path().join("a");
    for before in [5, 256, 300] {
        write_plain(&path, (1000..).take(before).map(record).chain([lacking.clone()]));
        assert_names(&refusal(&[&path]), &path, offset_of(before), "lacks the feature `w`");
    }
    write_plain(&path, [lacking]);
    assert_names(&refusal(&[&whole, &path]), &path, 0, "lacks the feature `w`");
    assert_names(&refusal(&[&path, &whole]), &whole, 0, "has the feature `w`");
}

#[test]
fn files_that_are_not_shards_are_explained() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("a");
    let length = (4u64 << 30).to_le_bytes();
    let checksum = crc32c::crc32c(&length).rotate_right(15).wrapping_add(0xa282_ead8);
    let huge = [&length[..], &checksum.to_le_bytes()].concat();
    for (bytes, cause, looks_like_one) in [
        (&b""[..], "no records", false),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03abcd", "gzip", false),
        (b"Some plain text in a file.", "not a TFRecord file", false),
        (&huge, "claims 4294967296 bytes", true),
    ] {
        fs::write(&path, bytes).unwrap();
        assert_names(&refusal(&[&path]), &path, 0, cause);
        assert_eq!(is_tfrecord(&path).unwrap(), looks_like_one, "{cause}");
    }
}

#[test]
fn vocabularies_must_agree() {
    let folders = [(); 3].map(|()| tempdir().unwrap());
    let first = write_listed(folders[0].path(), 1000..1001, "a\nb\n");
    let same = write_listed(folders[1].path(), 1000..1001, "\u{feff}a\r\nb\r\n");
    let other = write_listed(folders[2].path(), 1000..1001, "b\na\n");
    assert!(refusal(&[&first, &other]).contains("different vocabularies"));
    Dataset::open(&[first.clone(), same]).unwrap();
    fs::write(first.with_file_name(VOCAB_FILE), "c\n").unwrap();
    assert!(refusal(&[&first]).contains("is not the vocabulary"));
}

#[test]
fn a_version_1_manifest_still_describes_its_shard() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/version-1");
    let folder = tempdir().unwrap();
    let name = "shard-00000.tfrecord";
    let copy = folder.path().join(name);
    fs::copy(fixture.join(name), &copy).unwrap();
    let listed = open(&fixture.join(name));
    assert_eq!(listed.spec(), open(&copy).spec());
    assert_eq!(listed.spec().shards[0].fingerprint, 15370197735576718286);
    assert_eq!(listed.tokenizer().unwrap().vocab_file, fixture.join(VOCAB_FILE));

    let json = fs::read_to_string(fixture.join(MANIFEST_FILE)).unwrap();
    let save = |json: &str| fs::write(folder.path().join(MANIFEST_FILE), json).unwrap();
    save(&json.replace("\"version\":1", "\"version\":4"));
    assert!(refusal(&[&copy]).contains("format version 4"));
    for damaged in [&json[..100], &json.replace("\"records\":", "\"records\":999")] {
        save(damaged);
        assert!(refusal(&[&copy]).contains("the manifest is damaged"));
    }
    save(r#"{"name": "another program's manifest"}"#);
    assert_eq!(open(&copy).spec(), listed.spec());
}
