//! `shard-tool stats`: how much the shards hold, and how well their records are filled.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_records::place;
use rayon::prelude::*;
use serde_json::{Value, json};

use crate::decoding::{Origin, Tokens, origins};
use crate::inputs::{open_records, total_bytes};
use crate::progress::with_bar;

const BINS: usize = 8;
const BAR_WIDTH: u64 = 40;

#[derive(Default)]
pub struct Stats {
    /// The records in each shard.
    shards: Vec<u64>,
    /// How many records have each number of tokens.
    lengths: BTreeMap<usize, u64>,
    tokens: u64,
    /// Tokens and padding, were every record as long as it may be.
    slots: u64,
    masked: u64,
    unknown: u64,
    /// The tokens whose vocabulary is known.
    checked_for_unknown: u64,
    pairs: u64,
    random_pairs: u64,
}

/// `[UNK]` is counted by `vocab_file`, or else by the vocabulary beside the shards.
pub fn stats(paths: &[PathBuf], vocab_file: Option<&Path>) -> Result<Stats> {
    let origins = origins(paths, vocab_file)?;
    let shards: Vec<_> = with_bar("reading", total_bytes(paths), |bar| {
        let of_shard = |(path, origin): (&PathBuf, &Origin)| {
            Stats::of_shard(path, origin).inspect(|_| bar(total_bytes([path])))
        };
        paths.par_iter().zip(&origins).map(of_shard).collect()
    });
    shards.into_iter().try_fold(Stats::default(), |total, shard| Ok(total.join(shard?)))
}

fn share(part: u64, whole: u64) -> Option<f64> {
    (whole > 0).then(|| part as f64 / whole as f64)
}

impl Stats {
    fn of_shard(path: &Path, origin: &Origin) -> Result<Self> {
        let (mut reader, mut stats) = (open_records(path)?, Self::default());
        let mut offset = 0;
        while let Some(payload) = reader.read()? {
            let record = Tokens::of(payload).and_then(|record| {
                record.context("the record has no `input_ids`; see it with `shard-tool inspect`")
            });
            stats.count(&record.with_context(|| place(path, offset))?, origin);
            offset = reader.offset();
        }
        stats.shards.push(stats.lengths.values().sum());
        Ok(stats)
    }

    fn count(&mut self, record: &Tokens, origin: &Origin) {
        *self.lengths.entry(record.ids.len()).or_default() += 1;
        self.tokens += record.ids.len() as u64;
        self.slots += record.slots.max(origin.max_seq_length.unwrap_or(0)) as u64;
        self.masked += record.masks.len() as u64;
        self.pairs += u64::from(record.next_is_random.is_some());
        self.random_pairs += u64::from(record.next_is_random == Some(true));
        if let Some(tokenizer) = &origin.tokenizer {
            let unknown = tokenizer.specials().unknown;
            self.unknown +=
                record.originals().iter().filter(|&&id| Some(id) == unknown).count() as u64;
            self.checked_for_unknown += record.ids.len() as u64;
        }
    }

    fn join(mut self, more: Self) -> Self {
        self.shards.extend(more.shards);
        for (length, count) in more.lengths {
            *self.lengths.entry(length).or_default() += count;
        }
        Self {
            tokens: self.tokens + more.tokens,
            slots: self.slots + more.slots,
            masked: self.masked + more.masked,
            unknown: self.unknown + more.unknown,
            checked_for_unknown: self.checked_for_unknown + more.checked_for_unknown,
            pairs: self.pairs + more.pairs,
            random_pairs: self.random_pairs + more.random_pairs,
            ..self
        }
    }

    fn records(&self) -> u64 {
        self.shards.iter().sum()
    }

    /// Each bin's shortest and longest length, and its records.
    fn histogram(&self) -> Vec<(usize, usize, u64)> {
        let Some((&longest, _)) = self.lengths.last_key_value() else { return Vec::new() };
        let width = longest.div_ceil(BINS).max(1);
        let bin = |number: usize| {
            let low = number * width + usize::from(number > 0);
            let high = (number + 1) * width;
            (low, high.min(longest), self.lengths.range(low..=high).map(|(_, count)| count).sum())
        };
        (0..longest.div_ceil(width).max(1)).map(bin).collect()
    }

    /// Each share's key, its name for people, and its value if it can be told.
    fn shares(&self) -> [(&str, &str, Option<f64>); 4] {
        [
            ("padding", "padding", share(self.slots - self.tokens, self.slots)),
            ("unknown", "[UNK]", share(self.unknown, self.checked_for_unknown)),
            ("masked", "masked", share(self.masked, self.tokens).filter(|_| self.masked > 0)),
            ("random_next", "random next", share(self.random_pairs, self.pairs)),
        ]
    }

    pub fn to_json(&self) -> Value {
        let bin = |(from, to, records)| json!({ "from": from, "to": to, "records": records });
        let mut object = json!({
            "shards": self.shards.len(),
            "records": self.records(),
            "tokens": self.tokens,
            "lengths": self.histogram().into_iter().map(bin).collect::<Vec<_>>(),
        });
        self.shares().into_iter().for_each(|(key, _, share)| object[key] = json!(share));
        object
    }
}

impl fmt::Display for Stats {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = self.shards.iter();
        let least = counts.clone().min().unwrap_or(&0);
        let most = counts.max().unwrap_or(&0);
        writeln!(out, "shards       {} of {least} to {most} records", self.shards.len())?;
        writeln!(out, "records      {}\ntokens       {}", self.records(), self.tokens)?;
        for (key, name, share) in self.shares() {
            match share {
                Some(share) => writeln!(out, "{name:<12} {:.2}%", 100.0 * share)?,
                None if key == "unknown" => writeln!(out, "{name:<12} give --vocab_file to see")?,
                None => {}
            }
        }
        write!(out, "lengths")?;
        let histogram = self.histogram();
        let tallest = histogram.iter().map(|bin| bin.2).max().unwrap_or(1);
        for (low, high, records) in histogram {
            let bar = "#".repeat((records * BAR_WIDTH).div_ceil(tallest) as usize);
            write!(out, "\n{}", format!("{low:>7} to {high:<5} {records:>10} {bar}").trim_end())?;
        }
        Ok(())
    }
}
