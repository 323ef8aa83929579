//! `shard-tool`, run as a user runs it.

mod data_sets;
mod inputs;
mod resuming;
mod rig;
mod seeing;
mod token_shards;
mod tokenizers;

use std::fs;

use coord_records::Dataset;
use coord_shard_tool::{Preparation, Settings, Texts, Tokenizer, prepare};
use rig::{CREATE, Folder, GOOGLES_FLAGS, numbers, original_tokens};

#[test]
fn create_gives_googles_records_dealt_in_turn() {
    let folder = Folder::new();
    let googles = folder.records("google.tfrecord");
    assert!(googles.len() > 20 && numbers(&googles[0], "input_ids").len() == 64);
    folder.ok(&format!("{CREATE} {GOOGLES_FLAGS} --output_file a,b"));
    assert!(folder.records("a").iter().eq(googles.iter().step_by(2)));
    assert!(folder.records("b").iter().eq(googles.iter().skip(1).step_by(2)));
}

#[test]
fn files_saved_by_other_editors_give_the_same_records() {
    let folder = Folder::new();
    let (text, vocabulary) = (folder.read("text.txt"), folder.read("vocab.txt"));
    for ending in ["\r\n", "\r", " \t\n"] {
        folder.write("text.txt", format!("\u{feff}{}", text.trim_end().replace('\n', ending)));
        folder.write("vocab.txt", format!("\u{feff}{}", vocabulary.replace('\n', ending)));
        folder.ok(&format!("{CREATE} {GOOGLES_FLAGS} --output_file ours --overwrite"));
        assert!(folder.records("ours") == folder.records("google.tfrecord"), "{ending:?}");
    }
}

#[test]
fn output_depends_on_the_seed_and_not_on_the_threads() {
    let folder = Folder::new();
    // Enough for several chunks of text and several blocks in a shard.
    folder.write("long.txt", (folder.read("sample.txt") + "\n").repeat(45));
    for (name, threads, seed) in [("one", 1, 1), ("five", 5, 1), ("other", 5, 2)] {
        let vocab = format!("vocab long.txt --size 900 --output_file {name}.txt");
        let create = format!(
            "create --input_file long.txt --vocab_file {name}.txt --output_dir {name} \
             --shards 3 --dupe_factor 1 --random_seed {seed}"
        );
        assert!([vocab, create].iter().all(|line| folder.run(line, threads).status.success()));
    }
    assert!(folder.files("one") == folder.files("five"));
    assert_ne!(folder.dataset("one").spec().shards, folder.dataset("other").spec().shards);
    assert_eq!(folder.read("one/vocab.txt").lines().count(), 900);
    folder.assert_balanced("one", 3);
    assert!(folder.ok("verify one").contains("in 3 shards"));
}

#[test]
fn shards_mix_documents_and_label_their_pairs_truly() {
    let folder = Folder::new();
    // Token 5 + n is word n, and document d holds words 100 d to 100 d + 99 in order.
    let words: Vec<_> = (0..2000).map(|number| format!("w{number}")).collect();
    folder
        .write("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n".to_owned() + &words.join("\n"));
    let document = |words: &[String]| words.chunks(5).map(|s| s.join(" ") + "\n").collect();
    folder.write("text.txt", words.chunks(100).map(document).collect::<Vec<String>>().join("\n"));
    folder.ok(&format!("{CREATE} --output_dir out --shards 2 --max_seq_length 43"));
    let records = folder.records("out/shard-00000.tfrecord");
    let (mut documents, mut random) = ([0; 20], 0);
    for record in &records {
        let tokens = original_tokens(record);
        let [first, second, []] = tokens[1..].split(|&id| id == 3).collect::<Vec<_>>()[..] else {
            panic!("{record}");
        };
        let [of_first, of_second] = [first, second].map(|segment| (segment[0] - 5) / 100);
        let is_random = numbers(record, "next_sentence_labels") == [1];
        assert_eq!(is_random, of_first != of_second, "{record}");
        assert_eq!(numbers(record, "segment_ids").iter().sum::<usize>(), second.len() + 1);
        assert!([first, second].iter().all(|run| run.is_sorted_by(|a, b| a + 1 == *b)), "{record}");
        documents[of_first] += 1;
        random += usize::from(is_random);
    }
    assert!(!documents.contains(&0));
    assert!((40..70).contains(&(100 * random / records.len())), "{random} of {}", records.len());
}

#[test]
fn split_keeps_records_in_order_and_carries_the_vocabulary() {
    let folder = Folder::new();
    folder.ok(&format!("{CREATE} --output_dir two --shards 2 --dupe_factor 80 --nodo_lower_case"));
    folder.ok("split two/* --shards 7 --output_dir seven");
    assert!(folder.records("two") == folder.records("seven"));
    folder.assert_balanced("seven", 7);
    assert!(!folder.dataset("seven").tokenizer().unwrap().entry.lower_case);
    assert_eq!(folder.read("seven/vocab.txt"), folder.read("vocab.txt"));
    folder.ok("split seven --shards 3 --output_dir seven --overwrite");
    folder.assert_balanced("seven", 3);
    folder.ok("verify seven");
}

#[test]
fn split_cuts_text_between_documents() {
    let folder = Folder::new();
    folder.ok("split sample.txt --shards 4 --output_dir out");
    let pieces: Vec<_> = folder.files("out").into_values().collect();
    let whole = folder.read("sample.txt") + "\n";
    assert_eq!((pieces.len(), pieces.concat()), (4, whole.clone().into_bytes()));
    for piece in pieces {
        assert!(
            piece.ends_with(b"\n\n") && piece.len().abs_diff(whole.len() / 4) < whole.len() / 40
        );
    }
}

#[test]
fn a_folder_gives_its_text_until_it_holds_shards() {
    let folder = Folder::new();
    folder.ok("split text.txt --shards 2 --output_dir out");
    folder.ok("vocab out --size 300 --output_file out/vocab.txt");
    let create = "create --input_file out --vocab_file out/vocab.txt --output_dir out --shards 3";
    folder.expect(&format!("{create} --overwrite"), 0, "read 4 documents");
    folder.assert_balanced("out", 3);
    folder.expect("inspect out", 0, "passing over 2 file(s)");
    fs::remove_file(folder.path("out/shard-00001.tfrecord")).unwrap();
    folder.expect("inspect out", 0, "shard-00001.tfrecord is listed in the manifest");
}

#[test]
fn verify_names_every_fault() {
    let folder = Folder::new();
    folder.ok(&format!("{CREATE} --output_dir out --shards 4"));
    let mut shards = folder.files("out");
    let bytes = shards.get_mut("shard-00001.tfrecord").unwrap();
    let second = 16 + usize::from(u16::from_le_bytes([bytes[0], bytes[1]]));
    folder.write("out/shard-00002.tfrecord", &bytes[..second]);
    bytes[second + 30] ^= 1;
    folder.write("out/shard-00001.tfrecord", bytes);
    folder.write("out/shard-00000.tfrecord", "");
    folder.write("out/vocab.txt", "another\n");
    fs::remove_file(folder.path("out/shard-00003.tfrecord")).unwrap();
    for fault in [
        "shard-00000.tfrecord: byte offset 0: the shard holds no records",
        &format!("shard-00001.tfrecord: byte offset {second}: the record does not match"),
        "shard-00002.tfrecord: byte offset 0: the file differs from its manifest",
        "shard-00003.tfrecord is in the manifest but is missing",
        "vocab.txt is not the vocabulary",
    ] {
        folder.expect("verify out", 1, fault);
    }
    let shown = folder.expect("inspect out/shard-00001.tfrecord", 1, &format!("offset {second}"));
    assert!(shown.contains("input_ids (128): 2 "), "{shown}");
}

#[test]
fn mistakes_are_refused_and_change_nothing() {
    let folder = Folder::new();
    folder.write("latin.txt", b"fine\n\ncaf\xe9\n");
    folder.write("empty.txt", "\n \n");
    folder.write("wiki.jsonl", r#"{"body": "words"}"#);
    folder.ok(&format!("{CREATE} --output_dir old --shards 2"));
    let before = (folder.files("."), folder.files("old"));
    let create = |flags: &str| format!("create --vocab_file vocab.txt --output_dir new {flags}");
    for (line, message) in [
        (create("--input_file text.txt,wiki_*.txt"), "no file matches `wiki_*.txt`"),
        (create("--input_file latin.txt"), "latin.txt: line 3: the text is not UTF-8"),
        (create("--input_file empty.txt"), "empty.txt holds no text"),
        (create("--input_file wiki.jsonl"), "wiki.jsonl: line 1: there is no field `text`"),
        (create("--input_file google.tfrecord"), "text is expected"),
        (create("--input_file text.txt --shards 0"), "--shards is 0"),
        (create("--input_file text.txt --shards 900"), "too few for 900 shards"),
        (create("--input_file text.txt --max_seq_length 4"), "--max_seq_length is 4"),
        (create("--input_file text.txt --masked_lm_prob 15"), "--masked_lm_prob is 15"),
        (create("--input_file text.txt --vocab_file text.txt"), "no line `[UNK]`"),
        (create("--input_file text.txt --output_file a"), "give either"),
        (create("--input_file text.txt --encoding klingon"), "--encoding klingon is unknown"),
        (create("--input_file text.txt --layout packed --dupe_factor 2"), "the same text again"),
        (create("--input_file text.txt --layout packed --do_whole_word_mask"), "never masked"),
        (format!("{CREATE} --layout pairs --output_file a"), "token shards need a manifest"),
        (format!("{CREATE} --output_dir old"), "add --overwrite"),
        (format!("{CREATE} --output_file google.tfrecord"), "add --overwrite"),
        (format!("{CREATE} --output_file text.txt --overwrite"), "is also an input"),
        (format!("{CREATE} --output_file a,a"), "names a twice"),
        ("vocab text.txt --output_file vocab.txt".into(), "add --overwrite"),
        ("vocab text.txt --size 5 --output_file new".into(), "size is 5"),
        ("split text.txt --shards 5 --output_dir new".into(), "holds 4 documents"),
        ("split google.tfrecord --shards 900 --output_dir new".into(), "too few for 900"),
        ("split text.txt google.tfrecord --shards 2 --output_dir new".into(), "one kind at a time"),
        ("verify missing".into(), "no file matches `missing`"),
        ("verify s3://lab/shards".into(), "reads only local files"),
    ] {
        folder.expect(&line, 2, message);
        assert!(before == (folder.files("."), folder.files("old")), "{line}");
    }
}

#[test]
fn a_killed_run_is_cleared_away_and_a_live_one_is_left_alone() {
    let folder = Folder::new();
    fs::create_dir(folder.path(".out.partial")).unwrap();
    folder.write(".out.partial/shard-00009.tfrecord", "half");
    let live = fs::File::open(folder.path(".out.partial")).unwrap();
    live.lock().unwrap();
    let create = format!("{CREATE} --output_dir out --shards 1");
    folder.expect(&create, 2, "another process is writing out");
    live.unlock().unwrap();
    folder.ok(&create);
    assert!(folder.files("out").keys().eq(["manifest.json", "shard-00000.tfrecord", "vocab.txt"]));
    assert!(!folder.path(".out.partial").exists());
}

#[test]
fn text_that_would_spoil_a_run_gets_a_warning() {
    let folder = Folder::new();
    let text = folder.read("text.txt");
    let create = format!("{CREATE} --output_dir out --shards 1 --dupe_factor 1 --overwrite");
    assert!(!String::from_utf8_lossy(&folder.run(&create, 2).stderr).contains("warning"));
    for (spoiled, warning) in [
        (text.replace("\n\n", "\n").repeat(120), "the text is one document"),
        (text.replace('\n', "\n\n"), "every document is one sentence"),
        (text.replace(".\n", ". "), "lines longer than --max_seq_length 128"),
        (text.replace("the", "это"), "tokens are [UNK]"),
    ] {
        folder.write("text.txt", spoiled);
        folder.expect(&create, 0, warning);
    }
    folder.expect(
        &format!("{create} --max_seq_length 512"),
        0,
        "20 is too small for --max_seq_length 512",
    );
    folder.ok("vocab sample.txt --size 500 --nodo_lower_case --output_file vocab.txt --overwrite");
    folder.expect(&create, 0, "the vocabulary is cased, but the text is lower-cased");
    let cased = folder.run(&format!("{create} --nodo_lower_case"), 2);
    assert!(!String::from_utf8_lossy(&cased.stderr).contains("is cased"));
}

#[test]
fn raw_chinese_is_prepared_into_as_many_shards_as_it_fills() {
    let folder = Folder::new();
    let texts = Texts { paths: vec![folder.path("chinese.txt")], ..Texts::default() };
    prepare(Preparation {
        is_for_qwen2: false,
        samples: vec![coord_shard_tool::Sample { texts: texts.clone(), weight: 1.0 }],
        texts,
        eval_fraction: 0.0,
        output_dir: folder.path("job/data"),
        tokenizer: None,
        vocab_size: 2000,
        lower_case: None,
        settings: Settings { dupe_factor: 1, ..Settings::default() },
        shards: 64,
    })
    .unwrap();
    let records = folder.records("job/data");
    assert!((11..64).contains(&records.len()));
    folder.assert_balanced("job/data", records.len());
    let tokens =
        Tokenizer::load(&folder.path("job/data/vocab.txt"), None).unwrap().tokens().to_vec();
    let text = folder.read("chinese.txt").replace('\n', "");
    for record in &records {
        let decoded: String = original_tokens(record).iter().map(|&id| &tokens[id][..]).collect();
        let mut segments = decoded.strip_prefix("[CLS]").unwrap().split("[SEP]");
        assert!(segments.all(|segment| text.contains(segment)), "{decoded}");
    }
}

#[test]
fn splitting_never_replaces_the_shards_beside_its_input() {
    let folder = Folder::new();
    folder.expect(&format!("{CREATE} --output_dir out --shards 3"), 0, "");
    let before = folder.files("out");
    let line = "split out/shard-00000.tfrecord --shards 2 --output_dir ./out --overwrite";
    folder.expect(line, 2, "choose another --output_dir");
    assert_eq!(folder.files("out"), before);
}

#[test]
fn a_huge_line_is_used_whole_and_the_vocabulary_is_not_text() {
    let folder = Folder::new();
    folder.write("text.txt", "the ".repeat(100_000));
    let flags = "--input_file vocab.txt --output_dir out --shards 1 --dupe_factor 1";
    folder.expect(&format!("{CREATE} {flags}"), 0, "sentences, 100000 tokens");
    let dataset = Dataset::open(&[folder.path("out/shard-00000.tfrecord")]).unwrap();
    assert!(dataset.spec().records() >= 100_000 / 125);
}
