//! Which files of a folder or glob are read. Each file holds its own name, so that the output of
//! `split` lists them.

use std::fs;
use std::os::unix::fs::symlink;

use crate::rig::{CREATE, Folder};

const CARD: &str = "---\nlicense: mit\n---\n\nA card.\n";

fn folder_with(names: &str) -> Folder {
    let folder = Folder::new();
    add(&folder, names);
    folder
}

fn add(folder: &Folder, names: &str) {
    for name in names.split_whitespace() {
        let path = folder.path("d").join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, if name == "README.md" { CARD } else { name }).unwrap();
    }
}

/// `inputs` pass through the shell. Returns what was said.
#[track_caller]
fn assert_reads(folder: &Folder, inputs: &str, expected: &str) -> String {
    let flags = "--input_format text --shards 1 --output_dir out --overwrite";
    let output = folder.shell(&format!("$0 split {inputs} {flags}"));
    let said = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{inputs}: {said}");
    let read = folder.read("out/shard-00000.txt");
    assert_eq!(read.split_whitespace().collect::<Vec<_>>().join(" "), expected, "{inputs}: {said}");
    said
}

#[track_caller]
fn assert_refused(folder: &Folder, inputs: &str, message: &str) {
    folder.expect(&format!("split {inputs} --shards 1 --output_dir out"), 2, message);
}

#[test]
fn a_download_gives_its_train_split_however_it_is_named() {
    let [train, validation, test] =
        ["train", "validation", "test"].map(|split| format!("data/{split}-00000-of-00001.txt"));
    let folder = folder_with(&format!(
        "README.md LICENSE .gitattributes dataset_infos.json data/_SUCCESS {train} {validation} {test}"
    ));
    for inputs in ["d", "d/data", "'d/*'", "d/*", "'d/**/*'", "'d/data/*.txt'", "d/data/*", "d/*/*"]
    {
        let said = assert_reads(&folder, inputs, &train);
        assert!(said.matches("leaving out validation (").count() == 1, "{said}");
    }
    assert_reads(&folder, "'d/data/val*'", &validation);
    let said = assert_reads(&folder, &format!("d/{train},d/{test}"), &format!("{train} {test}"));
    assert!(said.contains("is named like held-out data"), "{said}");
    assert_reads(&folder, "d/LICENSE", "LICENSE");
}

#[test]
fn splits_are_told_from_the_names_of_files_and_folders() {
    for (files, train) in [
        ("train.txt dev.txt eval.txt", "train.txt"),
        ("wiki.train.raw wiki.valid.raw wiki.test.raw", "wiki.train.raw"),
        ("corpus.train corpus.dev", "corpus.train"),
        ("training/a.txt training/test.txt val/a.txt", "training/a.txt training/test.txt"),
        ("train0.txt train1.txt test0.txt make.py", "train0.txt train1.txt"),
        ("README.md corpus.txt validation.txt plot.png", "corpus.txt"),
        ("prepare.py CHANGELOG.md data/train-1.txt data/test-1.txt", "data/train-1.txt"),
    ] {
        let said = assert_reads(&folder_with(files), "d", train);
        assert!(said.contains("leaving out"), "{said}");
    }
}

#[test]
fn names_alone_leave_out_only_a_small_share_of_other_files() {
    for (files, other) in [
        ("train.txt val.txt", "books.txt"),
        ("README.md train.txt", "notes.md"),
        ("train-00000-of-00001.txt", "train_extra-00000-of-00001.txt"),
    ] {
        let folder = folder_with(&format!("{files} {other}"));
        let train = files.split(' ').find(|name| name.starts_with("train")).unwrap();
        folder.write(&format!("d/{train}"), format!("{train}{}", " ".repeat(100)));
        folder.write(&format!("d/{other}"), "x".repeat(50));
        assert_refused(&folder, "d", "may or may not be training data");
        folder.write(&format!("d/{other}"), "x");
        assert!(assert_reads(&folder, "d", train).contains("other files"));
    }
}

#[test]
fn several_words_are_read_but_for_metadata_and_held_out_splits() {
    let folder =
        folder_with("books/a.txt books/b.txt wiki/README.md wiki/w.train.txt wiki/w.test.txt");
    for inputs in ["d/books d/wiki", "d/*", "d/books/*.txt d/wiki/*", "d/*/*"] {
        let said = assert_reads(&folder, inputs, "books/a.txt books/b.txt wiki/w.train.txt");
        assert!(said.contains("w.test.txt") && said.contains("README.md"), "{said}");
    }
    assert_reads(&folder_with("train/a.txt val/a.txt"), "d/*/*", "train/a.txt");
    assert_refused(
        &folder_with("README.md LICENSE"),
        "d/LICENSE d/README.md",
        "only cards and metadata",
    );
}

#[test]
fn a_small_file_does_not_hide_the_folders_beside_it() {
    let folder = folder_with("extract.log AA/wiki_00 AB/wiki_00");
    assert_refused(&folder, "d", "Name 'd/*/' for the folders, or 'd/*' for both");
    assert_reads(&folder, "'d/*/'", "AA/wiki_00 AB/wiki_00");
    assert_reads(&folder, "'d/*'", "AA/wiki_00 AB/wiki_00 extract.log");
}

#[test]
fn a_data_folder_is_a_data_sets_only_if_the_card_or_its_names_say_so() {
    let folder = folder_with("README.md data/corpus.txt data/validation.txt");
    assert_reads(&folder, "d/data", "data/corpus.txt data/validation.txt");
    let card = "\u{feff}---\ndataset_info:\n---\n".encode_utf16().flat_map(u16::to_le_bytes);
    fs::write(folder.path("d/README.md"), Vec::from_iter(card)).unwrap();
    assert_reads(&folder, "d/data", "data/corpus.txt");
    let folder = folder_with("README.md");
    add(&folder, "data/train-00001-of-00003.txt");
    let said = assert_reads(&folder, "d/data", "data/train-00001-of-00003.txt");
    assert!(said.contains("only 1 of the 3 files"), "{said}");
}

#[test]
fn a_users_own_texts_are_all_read() {
    for files in [
        "chapter-1.txt test-results.txt",
        "chapter-1.txt test-results.txt train-journey.txt",
        "Apple.txt Moon.txt Test.txt Train.txt Zebra.txt",
        "contest.txt restraint.txt",
        "a.md b.md notice.md",
        "main.py setup.py",
        "dev-diary.txt test-results.txt",
    ] {
        assert_reads(&folder_with(files), "d", files);
    }
    let folder = folder_with("README.md a.md b.md x.txt");
    assert_refused(&folder, "d", "and also d/x.txt");
    folder.write("d/README.md", "---\ntitle: Notes\n---\n");
    assert!(assert_reads(&folder, "d", "a.md b.md x.txt").contains("README.md"));
}

#[test]
fn the_cards_configs_say_which_files_are_which() {
    let folder = folder_with("en/a.txt en/b.txt en/test.txt fr/train.txt fr/dev.txt");
    let card = |french: &str| {
        let header = format!(
            "\u{feff}---\nconfigs:\n- config_name: en\n  data_files:\n  - split: train\n    \
             path: [./en/test.txt, en/a*]\n  - split: validation\n    path: en/b.txt\n\
             - config_name: fr\n  data_dir: fr\n{french}---\n"
        );
        folder.write("d/README.md", header.replace('\n', "\r\n"));
    };
    card("");
    assert_refused(&folder, "d", "none is the default. Name one of: d/en; d/fr");
    assert_reads(&folder, "d/en", "en/test.txt en/a.txt");
    card("  default: true\n");
    assert_reads(&folder, "d", "fr/train.txt");
    card("  default: [\n");
    assert_refused(&folder, "d", "README.md");
    card("");
    fs::remove_dir_all(folder.path("d/en")).unwrap();
    assert_reads(&folder, "d", "fr/train.txt");
    fs::remove_file(folder.path("d/fr/train.txt")).unwrap();
    assert_refused(&folder, "d", "no train split, but only fr/dev.txt");
}

#[test]
fn a_saved_data_set_gives_the_files_that_it_lists() {
    let folder = folder_with("train/b train/a train/cache-1.arrow train/dataset_info.json dev/a");
    let state = r#"{"_data_files": [{"filename": "b"}, {"filename": "a"}]}"#;
    folder.write("d/train/state.json", state);
    folder.write("d/dev/state.json", r#"{"_data_files": [{"filename": "a"}]}"#);
    folder.write("d/dataset_dict.json", r#"{"splits": ["train", "dev"]}"#);
    for inputs in ["d", "d/*", "d/train", "'d/train/*'"] {
        assert_reads(&folder, inputs, "train/b train/a");
    }
    assert_reads(&folder, "'d/train/[bc]*'", "train/b");
    fs::remove_file(folder.path("d/train/a")).unwrap();
    assert_refused(&folder, "d", "d/train/a is listed in d/train/state.json");
}

#[test]
fn the_hubs_cache_is_read_through_its_links() {
    let folder =
        folder_with("datasets--a--b/blobs/1 datasets--a--b/blobs/2 datasets--a--b/refs/main");
    let snapshot = folder.path("d/datasets--a--b/snapshots/abc");
    fs::create_dir_all(&snapshot).unwrap();
    folder.write("d/datasets--a--b/refs/main", "abc");
    symlink("../../blobs/1", snapshot.join("train.txt")).unwrap();
    symlink("../../blobs/2", snapshot.join("test.txt")).unwrap();
    for inputs in ["d/datasets--a--b", "d/datasets--a--b/snapshots/abc"] {
        assert_reads(&folder, inputs, "datasets--a--b/blobs/1");
    }
    add(&folder, "datasets--a--b/blobs/3.incomplete");
    assert_refused(&folder, "d/datasets--a--b/snapshots/abc", "3.incomplete is a download");
}

#[test]
fn a_folder_whose_data_has_not_arrived_is_refused() {
    let folder = folder_with("README.md .gitattributes build.py");
    assert_refused(&folder, "d", "only README.md. Download");
    folder.write("d/d.py", "import datasets\nclass D(datasets.GeneratorBasedBuilder): pass\n");
    assert_refused(&folder, "d", "refs/convert/parquet");
    for files in [
        "a.txt b.txt.part",
        "a.txt.crdownload",
        "train.txt .cache/huggingface/download/data/x.incomplete",
    ] {
        assert_refused(&folder_with(files), "d", "a download that has not finished");
    }
}

#[test]
fn megatrons_two_files_are_one_input() {
    let folder = folder_with("x.bin x.idx");
    for inputs in ["d", "d/*", "d/x", "d/x.idx", "d/x.bin,d/x.idx"] {
        let full = |name| folder.path(name).display().to_string();
        let words = [inputs.split(',').map(full).collect::<Vec<_>>().join(",")];
        assert_eq!(coord_shard_tool::expand_inputs(&words).unwrap(), [folder.path("d/x.bin")]);
    }
}

#[test]
fn a_tokenizers_files_and_the_commands_output_are_not_text() {
    let folder =
        folder_with("a.txt merges.txt vocab.json tokenizer_config.json chat_template.jinja");
    assert_eq!(assert_reads(&folder, "d", "a.txt") + &assert_reads(&folder, "'d/*'", "a.txt"), "");
    assert_reads(&folder, "d/*", "a.txt");

    let folder = folder_with("model/notes.txt texts/README.md");
    fs::copy(folder.path("text.txt"), folder.path("d/texts/text.txt")).unwrap();
    fs::copy(folder.path("vocab.txt"), folder.path("d/model/vocab.txt")).unwrap();
    folder.ok(&format!("{CREATE} --shards 1 --output_dir plain"));
    for inputs in ["d", "d/*", "d/*/*"] {
        let flags = "--vocab_file d/model --shards 1 --output_dir d/shards --overwrite";
        folder.ok(&format!("create --input_file {inputs} {flags}"));
        assert!(folder.records("d/shards") == folder.records("plain"), "{inputs}");
    }
}
