//! When each matrix is gathered and its gradient reduced, and where they lie meanwhile. It follows
//! from the model alone, so all ranks make the same calls.

use std::ops::Range;

use coord_job::ZeroStage;
use coord_model::{Layout, Parameter, Visit};

/// In elements. It is a multiple of that of a [`Layout`], which the kernels are chosen for.
const ALIGNMENT: usize = 64;
/// In units of a model's largest hidden matrix, this is a little more than one of its blocks. So a
/// block is gathered once for its recomputation and its backward pass.
const BLOCK: usize = 3;

/// A stretch of a pass during which a matrix, or its gradient, has a place in a pool.
#[derive(Debug)]
pub(super) struct Residency {
    pub parameter: Parameter,
    pub place: Range<usize>,
    /// The first and the last visit that use it.
    pub first: usize,
    pub last: usize,
    /// So many of the earliest residencies must have ended before it can have its place.
    pub follows: usize,
    /// The visit before which they have.
    pub free_at: usize,
}

pub(super) struct Schedule {
    /// Both are in the order in which their exchanges start.
    pub weights: Vec<Residency>,
    pub grads: Vec<Residency>,
    /// The elements that their pools need.
    pub pool_lens: [usize; 2],
}

impl Schedule {
    pub fn new(model: &Layout, visits: &[Visit], stage: ZeroStage) -> Self {
        let reads = |window| stretches(model, visits.iter().map(|it| &it.reads), window);
        let writes = |window| stretches(model, visits.iter().map(|it| &it.writes), window);
        if stage != ZeroStage::Full {
            let mut grads = writes(usize::MAX);
            grads.sort_by_key(|it| it.last);
            return Self { weights: reads(usize::MAX), grads, pool_lens: [model.decayed_len(); 2] };
        }
        let hidden = model.parameters().filter(|&it| model.is_hidden_matrix(it));
        let unit = hidden.map(|it| aligned(model.range(it).len())).max().unwrap_or(ALIGNMENT);
        let (mut weights, mut grads) = (reads(BLOCK * unit), writes(0));
        let pool_lens =
            [place(&mut weights, (BLOCK + 1) * unit, unit), place(&mut grads, 2 * unit, unit)];
        Self { weights, grads, pool_lens }
    }
}

fn aligned(len: usize) -> usize {
    len.next_multiple_of(ALIGNMENT)
}

/// A matrix stays for its next use if it and those that came since have no more elements than
/// `window`. Their places are those of the model's own layout.
fn stretches<'a>(
    model: &Layout,
    uses: impl Iterator<Item = &'a Vec<Parameter>>,
    window: usize,
) -> Vec<Residency> {
    let mut all: Vec<Residency> = Vec::new();
    for (visit, parameters) in uses.enumerate() {
        for &parameter in parameters {
            let mut since = 0;
            let mut recent = all.iter_mut().rev().take_while(|earlier| {
                since += aligned(earlier.place.len());
                since <= window || earlier.first == visit
            });
            match recent.find(|earlier| earlier.parameter == parameter) {
                Some(earlier) => earlier.last = visit,
                None => all.push(Residency {
                    parameter,
                    place: model.range(parameter),
                    first: visit,
                    last: visit,
                    follows: 0,
                    free_at: 0,
                }),
            }
        }
    }
    all
}

/// Gives them places in a ring buffer of `least` elements, or of as many `unit`s more as it takes
/// for each to be free in time. Returns the elements that are used.
fn place(all: &mut [Residency], least: usize, unit: usize) -> usize {
    let largest = all.iter().map(|it| aligned(it.place.len())).max().unwrap_or(0);
    let mut len = least.max(largest);
    while !try_to_place(all, len) {
        len += unit;
    }
    all.iter().map(|it| it.place.end).max().unwrap_or(0)
}

fn try_to_place(all: &mut [Residency], pool_len: usize) -> bool {
    let mut end = 0;
    for index in 0..all.len() {
        let (earlier, [own, ..]) = all.split_at_mut(index) else { unreachable!() };
        let len = own.place.len();
        let start = if end + len <= pool_len { end } else { 0 };
        own.place = start..start + len;
        end = aligned(own.place.end);
        let overlaps = |it: &Residency| it.place.start < own.place.end && start < it.place.end;
        own.follows = earlier.iter().rposition(overlaps).map_or(0, |last| last + 1);
        own.free_at =
            earlier.iter().filter(|it| overlaps(it)).map(|it| it.last + 1).max().unwrap_or(0);
        if own.free_at > own.first {
            return false;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use coord_model::{Catalogue, Registry, features_of_length};

    use super::*;

    fn schedule(arch: &str, recomputes: bool) -> (Schedule, Vec<Visit>) {
        let registry = Registry::builtin();
        let spec = Catalogue(&registry).preset(arch, 30_000, None).unwrap();
        let assembly = registry.assemble(&spec).unwrap();
        let network = assembly.network(&features_of_length(16, 2), 1, recomputes).unwrap();
        let visits = network.visits(true);
        (Schedule::new(&assembly.layout, &visits, ZeroStage::Full), visits)
    }

    #[test]
    fn every_use_has_a_place_that_nothing_else_has_from_the_start_of_its_exchange() {
        for arch in ["llama_135m", "bert_base", "gpt2_small", "modernbert_base"] {
            for recomputes in [false, true] {
                let (Schedule { weights, grads, .. }, visits) = schedule(arch, recomputes);
                for (at, visit) in visits.iter().enumerate() {
                    for (all, used) in [(&weights, &visit.reads), (&grads, &visit.writes)] {
                        let here: Vec<_> =
                            all.iter().filter(|it| (it.free_at..=it.last).contains(&at)).collect();
                        let is_there = |parameter: &Parameter| {
                            here.iter().any(|it| it.parameter == *parameter && it.first <= at)
                        };
                        assert!(used.iter().all(is_there), "{arch}, visit {at}");
                        let mut places: Vec<_> = here.iter().map(|it| it.place.clone()).collect();
                        places.sort_by_key(|place| place.start);
                        assert!(places.is_sorted_by(|one, next| one.end <= next.start), "{arch}");
                    }
                }
            }
        }
    }

    #[test]
    fn recomputation_gathers_nothing_again_and_blocks_come_ahead_of_need() {
        let [plain, recomputing] = [false, true].map(|it| schedule("llama_8b", it).0.weights);
        // Four matrices in each of 32 blocks, going forward and back, and the two tables.
        assert!((2 * 127..=2 * 128 + 2).contains(&plain.len()), "{}", plain.len());
        assert_eq!(recomputing.len(), plain.len());
        let early = recomputing.iter().filter(|it| it.free_at < it.first).count();
        assert!(early + 8 > recomputing.len(), "{early}");
    }
}
