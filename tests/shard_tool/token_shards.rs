//! Token shards: each layout holds the text once, whole and unmasked.

use std::path::Path;

use coord_job::{MaskingSettings, SpecialIds, TokenLayout};
use coord_records::Dataset;
use coord_shard_tool::{TextShards, Tokenizer, write_token_shards};

use crate::rig::{CREATE, Folder, numbers};

const START: usize = 2;
const END: usize = 3;

/// Token 5 + n is word n, and document d holds words 100 d to 100 d + 99, five to a sentence.
fn numbered_words() -> Folder {
    let folder = Folder::new();
    let words: Vec<_> = (0..2000).map(|number| format!("w{number}")).collect();
    folder
        .write("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n".to_owned() + &words.join("\n"));
    let document = |words: &[String]| words.chunks(5).map(|s| s.join(" ") + "\n").collect();
    folder.write("text.txt", words.chunks(100).map(document).collect::<Vec<String>>().join("\n"));
    folder
}

fn ids_of(folder: &Folder, layout: &str) -> Vec<Vec<usize>> {
    folder
        .ok(&format!("{CREATE} --output_dir out --shards 2 --max_seq_length 43 --layout {layout}"));
    let records = folder.records("out");
    assert!(records.iter().all(|record| record.get("masked_lm_ids").is_none()));
    records.iter().map(|record| numbers(record, "input_ids")).collect()
}

#[track_caller]
fn assert_each_word_once(records: &[Vec<usize>]) {
    let mut words: Vec<_> = records.concat().into_iter().filter(|&id| id > 4).collect();
    words.sort_unstable();
    assert!(words.into_iter().eq(5..2005));
}

#[test]
fn full_sentences_are_never_cut_and_fill_their_records() {
    let records = ids_of(&numbered_words(), "sentences");
    assert_each_word_once(&records);
    for ids in &records {
        let [START, body @ .., END] = &ids[..] else { panic!("{ids:?}") };
        for run in body.split(|&id| id == END) {
            assert!(run[0] % 5 == 0 && run.len() % 5 == 0, "{ids:?}");
            assert!(run.is_sorted_by(|a, b| a + 1 == *b && b % 100 != 5), "{ids:?}");
        }
    }
    assert!(records.iter().filter(|ids| !(38..=43).contains(&ids.len())).count() <= 1);
    assert!(records.iter().any(|ids| ids[..ids.len() - 1].contains(&END)));
}

#[test]
fn packed_records_are_full_with_an_end_token_after_each_document() {
    let folder = numbered_words();
    let records = ids_of(&folder, "packed");
    assert_each_word_once(&records);
    assert_eq!(records.iter().filter(|ids| ids.len() != 43).count(), 1);
    assert_eq!(records.concat().len(), 2000 + 20);
    for &[id, next] in records.iter().flat_map(|ids| ids.array_windows()) {
        let expected = if id % 100 == 4 { END } else { id + 1 };
        assert!(if id == END { next % 100 == 5 } else { next == expected }, "{id} {next}");
    }
    assert_eq!(folder.dataset("out").token_format().unwrap().masking, None);
}

#[test]
fn pairs_are_labelled_truly_and_keep_their_format_when_split() {
    let folder = numbered_words();
    for (ids, record) in ids_of(&folder, "pairs").iter().zip(folder.records("out")) {
        let [first, second, []] = ids[1..].split(|&id| id == END).collect::<Vec<_>>()[..] else {
            panic!("{record}");
        };
        let is_random = (first[0] - 5) / 100 != (second[0] - 5) / 100;
        assert_eq!(numbers(&record, "next_sentence_labels"), [usize::from(is_random)]);
        let segments = [vec![0; first.len() + 2], vec![1; second.len() + 1]].concat();
        assert_eq!(numbers(&record, "segment_ids"), segments);
    }
    folder.ok("split out --shards 3 --output_dir three");
    let format = folder.dataset("three").token_format().unwrap();
    assert_eq!(
        (format.layout, format.max_seq_length, format.vocab_size),
        (TokenLayout::Pairs, 43, 2005)
    );
    assert_eq!(format.masking.unwrap().max_predictions, 7);

    folder.ok(&format!("{CREATE} --output_dir longer --shards 1 --layout pairs"));
    let mixed = ["out", "longer"].map(|name| folder.path(name).join("shard-00000.tfrecord"));
    assert!(Dataset::open(&mixed).unwrap_err().to_string().contains("differ in their layout"));
}

#[test]
fn whole_word_masking_marks_where_words_start() {
    let folder = Folder::new();
    folder.write("text.txt", folder.read("sample.txt"));
    folder.ok(&format!(
        "{CREATE} --output_dir out --shards 1 --layout sentences --do_whole_word_mask"
    ));
    let vocabulary = folder.read("vocab.txt");
    let tokens: Vec<_> = vocabulary.lines().collect();
    for record in folder.records("out") {
        // The rest of a word that an overlong sentence left for this record is a word of its own.
        let ids = numbers(&record, "input_ids").into_iter().enumerate();
        let starts =
            ids.map(|(place, id)| usize::from(place == 1 || !tokens[id].starts_with("##")));
        assert_eq!(numbers(&record, "word_starts"), starts.collect::<Vec<_>>());
    }
}

#[test]
fn texts_become_one_record_each_as_in_uni_core() {
    let folder = Folder::new();
    folder.write("dict.txt", "[PAD] 0\r\n[UNK] 0\r\n[CLS] 0\r\n[SEP] 0\r\nthe 90\r\ncat 7\r\n");
    let tokenizer = Tokenizer::load(&folder.path("dict.txt"), None).unwrap();
    let masking = MaskingSettings { probability: 0.15, max_predictions: 1, whole_word: false };
    let wish = TextShards { output_dir: folder.path("out"), shards: 4, max_seq_length: 5, masking };
    let texts = ["The <unk> cat", "cat cat cat cat cat"].map(|text| Ok(text.to_owned()));
    assert_eq!(write_token_shards(texts.into_iter(), &tokenizer, &wish).unwrap().len(), 2);
    let ids: Vec<_> =
        folder.records("out").iter().map(|record| numbers(record, "input_ids")).collect();
    assert_eq!(ids, [[2, 4, 1, 5, 3], [2, 5, 5, 5, 5]]);
    assert_eq!(folder.dataset("out").token_format().unwrap().specials.mask, Some(6));
}

#[test]
fn token_shards_with_a_version_2_manifest_still_open() {
    let fixture =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/records/tests/fixtures/version-2");
    let dataset = Dataset::open(&[fixture.join("shard-00000.tfrecord")]).unwrap();
    let format = dataset.token_format().unwrap();
    let specials = SpecialIds { start: 0, pad: Some(1), end: 2, unknown: Some(3), mask: Some(4) };
    assert_eq!((format.layout, format.specials), (TokenLayout::Sentences, specials));
    assert!(format.masking.unwrap().whole_word);
    assert!(!Tokenizer::of_shards(dataset.tokenizer().unwrap()).unwrap().is_word_piece());
    let shown = Folder::new().ok(&format!("inspect {}", fixture.display()));
    assert!(shown.contains(r"text: <s>The café is shut.\nThe shop is not.</s>"), "{shown}");
}

#[test]
fn a_version_3_manifest_still_describes_all_of_its_tokenizer() {
    let fixture =
        Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/records/tests/fixtures/version-3");
    let dataset = Dataset::open(&[fixture.join("shard-00000.tfrecord")]).unwrap();
    let stored = dataset.tokenizer().unwrap();
    let tokenizer = Tokenizer::of_shards(stored).unwrap();
    assert_eq!(tokenizer.encode("The Watermill").unwrap(), [5, 8]);
    assert_eq!(tokenizer.entry(), stored.entry);
}
