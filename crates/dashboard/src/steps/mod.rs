//! A job's steps in tiles, at several levels of detail. At level 0 a span is one step,
//! and at each level above, it is eight spans of the one below. Coarse spans are made from blocks in
//! memory, and fine ones from the file.

mod span;
mod spikes;
mod tile;

use std::path::Path;

use anyhow::Result;
use coord_folder::Tail;
use serde::Serialize;

use crate::log_reader::Summary;
use span::{Span, Step, Totals};
use spikes::Spikes;
pub use tile::Tile;

/// `page/steps.js` has these two as well.
const FANOUT: u64 = 8;
const TILE_SPANS: u64 = 2048;
const BLOCK_LEVEL: u32 = 2;
const BLOCK_STEPS: u64 = FANOUT.pow(BLOCK_LEVEL);

#[derive(Clone, Copy)]
pub struct TileId {
    pub level: u32,
    pub index: u64,
}

struct Block {
    /// Of its first line.
    offset: u64,
    span: Span,
}

#[derive(Serialize)]
pub struct Steps {
    /// It changes when the file is read anew, which outdates every tile.
    pub revision: String,
    count: u64,
    /// The lowest at which one tile holds all steps.
    top_level: u32,
    pub newest: Option<Step>,
    spikes: Spikes,
    #[serde(skip)]
    blocks: Vec<Block>,
    /// The spans of the top level, while that is finer than the blocks.
    #[serde(skip)]
    fine_overview: Vec<Span>,
    #[serde(skip)]
    newest_offset: u64,
}

impl Default for Steps {
    fn default() -> Self {
        Self {
            revision: uuid::Uuid::new_v4().simple().to_string(),
            count: 0,
            top_level: 0,
            newest: None,
            spikes: Spikes::default(),
            blocks: vec![],
            fine_overview: vec![],
            newest_offset: 0,
        }
    }
}

impl Summary for Steps {
    type Line = Step;

    fn push(&mut self, step: Step, offset: u64) -> bool {
        let Some(end) = self.totals().after(&step) else { return false };
        let span = Span::new(&step, end);
        match self.blocks.last_mut().filter(|_| !self.count.is_multiple_of(BLOCK_STEPS)) {
            Some(open) => open.span = open.span.followed_by(span),
            None => self.blocks.push(Block { offset, span }),
        }
        if self.count == TILE_SPANS * FANOUT.pow(self.top_level) {
            self.top_level += 1;
            self.fine_overview = merged(&self.fine_overview, FANOUT);
        }
        if self.top_level < BLOCK_LEVEL {
            let is_open = !self.count.is_multiple_of(FANOUT.pow(self.top_level));
            let open = self.fine_overview.pop_if(|_| is_open);
            self.fine_overview.push(open.map_or(span, |open| open.followed_by(span)));
        }
        self.spikes.push(&step);
        self.count += 1;
        self.newest = Some(step);
        self.newest_offset = offset;
        true
    }
}

impl Steps {
    pub fn totals(&self) -> Totals {
        self.totals_before(self.blocks.len())
    }

    fn totals_before(&self, block: usize) -> Totals {
        self.blocks[..block].last().map_or_else(Totals::default, |it| it.span.end)
    }

    /// `file` is the one that the steps were read from.
    pub fn totals_at(&self, file: &Path, step: u64) -> Result<Totals> {
        let block = self.blocks.partition_point(|it| it.span.end.step <= step);
        let ends = self.read(file, block, block + 1)?.into_iter().map(|span| span.end);
        Ok(ends.take_while(|end| end.step <= step).last().unwrap_or(self.totals_before(block)))
    }

    pub fn overview(&self) -> Tile {
        match self.top_level {
            level @ ..BLOCK_LEVEL => Tile::new(Totals::default(), &self.fine_overview, level == 0),
            level => self.tile_of_blocks(level, 0, self.blocks.len()),
        }
    }

    pub fn finer_tiles(&self) -> impl Iterator<Item = TileId> {
        (0..self.top_level).flat_map(|level| {
            let tiles = self.count.div_ceil(TILE_SPANS * FANOUT.pow(level));
            (0..tiles).map(move |index| TileId { level, index })
        })
    }

    /// One beyond the steps is empty.
    pub fn tile(&self, file: &Path, TileId { level, index }: TileId) -> Result<Tile> {
        let level = level.min(self.top_level);
        let width = TILE_SPANS * FANOUT.pow(level) / BLOCK_STEPS;
        let [from, to] = [index, index.saturating_add(1)]
            .map(|edge| edge.saturating_mul(width).min(self.blocks.len() as u64) as usize);
        if level >= BLOCK_LEVEL {
            return Ok(self.tile_of_blocks(level, from, to));
        }
        let spans = merged(&self.read(file, from, to)?, FANOUT.pow(level));
        Ok(Tile::new(self.totals_before(from), &spans, level == 0))
    }

    fn tile_of_blocks(&self, level: u32, from: usize, to: usize) -> Tile {
        let spans = Vec::from_iter(self.blocks[from..to].iter().map(|block| block.span));
        Tile::new(self.totals_before(from), &merged(&spans, FANOUT.pow(level - BLOCK_LEVEL)), false)
    }

    /// The single steps of some blocks. It passes over the same lines as `push` did.
    fn read(&self, file: &Path, from: usize, to: usize) -> Result<Vec<Span>> {
        let Some(first) = self.blocks.get(from) else { return Ok(vec![]) };
        let end = self.blocks.get(to).map_or(self.newest_offset + 1, |next| next.offset);
        let mut totals = self.totals_before(from);
        let mut spans = vec![];
        Tail::starting_at(file.into(), first.offset).read(end - first.offset, |line| {
            if let Ok(step) = serde_json::from_slice(line)
                && let Some(after) = totals.after(&step)
            {
                totals = after;
                spans.push(Span::new(&step, after));
            }
        })?;
        Ok(spans)
    }
}

fn merged(spans: &[Span], width: u64) -> Vec<Span> {
    let merge = |some: &[Span]| some.iter().copied().reduce(Span::followed_by);
    spans.chunks(width as usize).filter_map(merge).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::log_reader::LogReader;

    /// Steps of half a second. Step 5,000 begins a launch, a day after the step before it.
    fn line(step: u64) -> String {
        let time = step as f64 / 2.0 + if step >= 5000 { 86_400.0 } else { 0.0 };
        let launch = if step == 1 || step == 5000 { "2.5" } else { "null" };
        let loss = if step == 4000 { "null".into() } else { step.to_string() };
        let damage = if step == 7000 { "{\"step\":3,\"time\":0}\n\u{0}\n" } else { "" };
        format!(
            "{{\"step\":{step},\"time\":{time},\"launch_seconds\":{launch},\"loss\":{loss},\"tokens\":10}}\n{damage}"
        )
    }

    fn column(value: &Value) -> Vec<Option<f64>> {
        value.as_array().unwrap().iter().map(Value::as_f64).collect()
    }

    #[test]
    fn every_level_covers_each_step_once_and_keeps_the_extremes() {
        for (count, top_level) in [(2048, 0), (2049, 1), (16_385, 2), (131_101, 3)] {
            let file = tempfile::NamedTempFile::new().unwrap();
            std::fs::write(&file, (1..=count).map(line).collect::<String>()).unwrap();
            let mut reader = LogReader::<Steps>::new(file.path().into());
            reader.catch_up().unwrap();
            let steps = &reader.summary;
            assert_eq!(steps.top_level, top_level);
            let mut reached = vec![0; top_level as usize + 1];
            let finer =
                steps.finer_tiles().map(|id| (id.level, steps.tile(file.path(), id).unwrap()));
            for (level, tile) in finer.chain([(top_level, steps.overview())]) {
                let (tile, last) = (json!(tile), &mut reached[level as usize]);
                assert_eq!(
                    (&tile["start"]["step"], &tile["start"]["tokens"]),
                    (&json!(last), &json!(*last * 10))
                );
                let greatest = column(tile["loss"].as_array().unwrap().last().unwrap());
                for (index, (width, greatest)) in
                    column(&tile["steps"]).into_iter().zip(greatest).enumerate()
                {
                    let own = *last + 1..=(*last + 8u64.pow(level)).min(count);
                    assert_eq!(width, Some(own.clone().count() as f64));
                    assert_eq!(greatest, own.clone().rfind(|&it| it != 4000).map(|it| it as f64));
                    let took = |step| if step == 1 || step == 5000 { 2_500_000 } else { 500_000 };
                    assert_eq!(tile["microseconds"][index], own.clone().map(took).sum::<u64>());
                    *last = *own.end();
                }
            }
            assert!(reached.iter().all(|&last| last == count));
            assert_eq!(steps.totals_at(file.path(), 100).unwrap().tokens, 1000);
            let beyond = steps.tile(file.path(), TileId { level: u32::MAX, index: u64::MAX });
            assert_eq!(json!(beyond.unwrap())["steps"], json!([]));
        }
    }
}
