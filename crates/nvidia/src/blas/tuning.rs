//! Timing the heuristic's candidates, of which the first is often not the fastest.

use anyhow::Result;
use coord_job::{Algorithms, Choice};

use super::kind::Kind;
use super::plan::Plan;
use super::{Blas, Product};
use crate::{Event, Memory, Span, cache};

/// The candidates take turns, so that a card that warms up or slows down favours none.
const ROUNDS: usize = 3;
/// Products between two events.
const REPEATS: usize = 4;
/// Less than this share is noise, and no reason to leave the heuristic's first choice.
const LEAST_GAIN: f32 = 0.02;

impl Blas {
    /// The fastest algorithms for those `products` that `known` does not cover. Their memory is not
    /// touched: they are timed on memory of their own, which `fill` gives its numbers.
    ///
    /// The host keeps the result, so that the next job with these products, and room for the same
    /// of them, gets the same bits.
    pub fn tune(
        &self,
        products: &[Product],
        known: &Algorithms,
        fill: &dyn Fn(Span) -> Result<()>,
    ) -> Result<Algorithms> {
        let fingerprint = self.fingerprint();
        let mut covered = known.clone();
        let mut open = Vec::new();
        let kinds = products.iter().map(|product| (Kind::of(product), product));
        for (kind, product) in kinds.filter(|(kind, it)| kind.is_tunable && it.output.bytes() > 0) {
            let first = Choice {
                product: kind.name(&fingerprint),
                rows: kind.tokens() as u64,
                candidate: 0,
            };
            if covered.find(first.product, first.rows).is_none() {
                covered.add(first);
                open.push((first, product));
            }
        }
        // Before the cache is asked, whose times may be of a job with more or less room.
        let timed: Vec<_> = open.iter_mut().filter(|(_, it)| self.has_room_for(it)).collect();
        if !timed.is_empty() {
            let key = Vec::from_iter(timed.iter().map(|(it, _)| (it.product, it.rows)));
            let time_all = || timed.iter().map(|(_, it)| self.fastest(it, fill)).collect();
            let fastest = cache::get_or_make("algorithms", &format!("{key:?}"), time_all)?;
            for ((choice, _), candidate) in timed.into_iter().zip(fastest) {
                choice.candidate = candidate.into();
            }
        }
        let mut chosen = Algorithms::default();
        open.into_iter().for_each(|(choice, _)| chosen.add(choice));
        Ok(chosen)
    }

    /// A job that fills its card may have no room for a second copy of a large weight, or for the
    /// check of the choice, which takes up to three times the product's memory.
    fn has_room_for(&self, product: &Product) -> bool {
        self.on_own_memory(product).is_ok_and(|(_, memory)| {
            let words: usize = memory.iter().map(|memory| memory.span().len()).sum();
            Memory::allocate(self.stream.device(), 2 * words).is_ok()
        })
    }

    fn on_own_memory(&self, product: &Product) -> Result<(Product, Vec<Memory>)> {
        let mut memory = Vec::new();
        let product = product.moved(|like| {
            let own = Memory::allocate(self.stream.device(), like.bytes().div_ceil(4))?;
            let span = own.span().cast(like.format()).slice(0..like.len());
            memory.push(own);
            span
        })?;
        Ok((product, memory))
    }

    /// Its place among the candidates.
    fn fastest(&self, product: &Product, fill: &dyn Fn(Span) -> Result<()>) -> Result<u8> {
        let (product, memory) = self.on_own_memory(product)?;
        let mut plan = Plan::new(self, Kind::of(&product), product.epilogue)?;
        let candidates = plan.candidates.clone();
        if candidates.len() < 2 {
            return Ok(0);
        }
        memory.iter().try_for_each(|memory| fill(memory.span()))?;

        let mut times = vec![f32::INFINITY; candidates.len()];
        for index in (0..candidates.len()).cycle().take(ROUNDS * candidates.len()) {
            plan.prefer(Some(candidates[index]));
            // The first product loads the kernel, and keeps the card busy while the rest are queued.
            // An algorithm that fails is passed over.
            if plan.run(self, &product).unwrap_or(false) {
                times[index] = times[index].min(self.milliseconds(&mut plan, &product)?);
            }
        }
        times[0] *= 1.0 - LEAST_GAIN;
        Ok((0..times.len()).min_by(|&a, &b| times[a].total_cmp(&times[b])).unwrap_or(0) as u8)
    }

    fn milliseconds(&self, plan: &mut Plan, product: &Product) -> Result<f32> {
        let device = self.stream.device();
        let [mut start, mut end] = [Event::timed(device)?, Event::timed(device)?];
        start.record(&self.stream)?;
        (0..REPEATS).try_for_each(|_| plan.run(self, product).map(drop))?;
        end.record(&self.stream)?;
        end.wait()?;
        end.milliseconds_since(&start)
    }
}
