//! `inspect` and `stats`, against what is counted here from Google's records.

use serde_json::Value;

use crate::rig::{CREATE, Folder, numbers, original_tokens};

#[test]
fn inspect_shows_the_text_with_its_masks() {
    let folder = Folder::new();
    folder.write("vocab.txt", "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\ncat\n##s\nsat\n");
    let mut record = coord_records::example::Builder::new();
    record.int64s("input_ids", &[2, 5, 6, 4, 3, 0]).int64s("input_mask", &[1, 1, 1, 1, 1, 0]);
    record.int64s("masked_lm_positions", &[3, 0]).int64s("masked_lm_ids", &[7, 0]);
    let mut shard = coord_records::Writer::new(Vec::new());
    shard.write(&record.floats("masked_lm_weights", &[1.0, 0.0]).finish()).unwrap();
    folder.write("shard", shard.into_inner());
    assert!(folder.ok("inspect shard").contains("text: [CLS] cats {[MASK] => sat} [SEP]\n"));
    std::fs::rename(folder.path("vocab.txt"), folder.path("moved.txt")).unwrap();
    assert!(!folder.expect("inspect shard", 0, "give --vocab_file").contains("text:"));
    assert!(folder.ok("inspect shard --vocab_file moved.txt").contains("cats"));
}

#[test]
fn stats_counts_what_the_records_hold() {
    let folder = Folder::new();
    folder.write("text.txt", folder.read("text.txt").replace(" a ", " я "));
    folder.ok(&format!("{CREATE} --output_dir out --shards 3"));
    let records = folder.records("out");
    let tokens: Vec<_> = records.iter().map(original_tokens).collect();
    let total = tokens.concat().len() as f64;
    let unknown = tokens.concat().iter().filter(|&&id| id == 1).count() as f64;
    let masked: usize = records.iter().flat_map(|r| numbers(r, "masked_lm_weights")).sum();

    let stats: Value = serde_json::from_str(&folder.ok("stats out --json")).unwrap();
    assert!(unknown > 0.0 && stats["shards"] == 3 && stats["records"] == records.len());
    let slots = 128.0 * records.len() as f64;
    assert_eq!(stats["padding"], (slots - total) / slots);
    assert_eq!(stats["unknown"], unknown / total);
    assert_eq!(stats["masked"], masked as f64 / total);
    let bins = stats["lengths"].as_array().unwrap();
    for bin in bins {
        let lengths = bin["from"].as_u64().unwrap()..=bin["to"].as_u64().unwrap();
        let inside = tokens.iter().filter(|ids| lengths.contains(&(ids.len() as u64)));
        assert_eq!(bin["records"], inside.count());
    }
    assert_eq!(
        bins.iter().map(|bin| bin["records"].as_u64().unwrap()).sum::<u64>(),
        records.len() as u64
    );
    let shown = folder.ok("stats out");
    assert!(shown.contains(&format!("[UNK]        {:.2}%", 100.0 * unknown / total)), "{shown}");
}
