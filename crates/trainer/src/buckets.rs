//! Cuts the gradients into pieces whose all-reduce starts while the backward pass goes on.

use anyhow::Result;
use coord_collective::{Collective, Exchange};
use coord_job::Precision;
use coord_model::{Layout, Parameter, Weights};

/// Every bucket costs a round trip, and nothing travels until the first is whole.
const BUCKETS: usize = 16;
const MAX_BUCKET_LEN: usize = 8 << 20;
/// The last bucket overlaps nothing, so towards the end buckets shrink, by up to this factor.
const TAPER: usize = 4;

/// The first matrix of a model is finished last, so nothing is gained by cutting it.
pub(crate) fn overlapped_len(layout: &Layout) -> usize {
    let first_matrix = layout.tensors().iter().find(|it| it.shape.len() > 1);
    first_matrix.map_or(0, |tensor| tensor.range.start)
}

/// One step's all-reduce. The cuts depend on the layout alone, so all ranks make the same calls.
pub(crate) struct Reduction<'a> {
    collective: &'a mut dyn Collective,
    weights: &'a Weights,
    wire: Precision,
    bucket_len: usize,
    overlapped_len: usize,
    /// Elements whose all-reduce has started.
    started: usize,
}

impl<'a> Reduction<'a> {
    pub fn new(collective: &'a mut dyn Collective, weights: &'a Weights, wire: Precision) -> Self {
        let bucket_len = (weights.sums().len() / BUCKETS + 1).next_power_of_two();
        Self {
            collective,
            weights,
            wire,
            bucket_len: bucket_len.min(MAX_BUCKET_LEN),
            overlapped_len: overlapped_len(weights.layout()),
            started: 0,
        }
    }

    /// The gradients are final up to the end of `parameter`.
    pub fn finished(&mut self, parameter: Parameter) -> Result<()> {
        self.start_whole_buckets(self.weights.layout().range(parameter).end)
    }

    /// Starts to sum all that is left. The loss's totals go with it, unless it is rounded.
    pub fn start_the_rest(mut self) -> Result<()> {
        self.start_whole_buckets(self.overlapped_len)?;
        if self.wire == Precision::F32 {
            return self.start_up_to(self.weights.sums().len());
        }
        self.start_up_to(self.weights.grads().len())?;
        self.collective.start(Exchange::AllReduce(Precision::F32), &self.weights.totals())
    }

    fn start_whole_buckets(&mut self, ready: usize) -> Result<()> {
        while self.end_of_bucket() <= ready.min(self.overlapped_len) {
            self.start_up_to(self.end_of_bucket())?;
        }
        Ok(())
    }

    fn end_of_bucket(&self) -> usize {
        let part_of_rest = ((self.overlapped_len - self.started) / 4).next_power_of_two();
        self.started + part_of_rest.clamp(self.bucket_len.div_ceil(TAPER), self.bucket_len)
    }

    fn start_up_to(&mut self, end: usize) -> Result<()> {
        let bucket = self.weights.sums().slice(self.started..end);
        self.started = end;
        self.collective.start(Exchange::AllReduce(self.wire), &bucket)
    }
}

#[cfg(test)]
mod tests {
    use coord_collective::Solo;
    use coord_compute::reference::Reference;
    use coord_model::{Catalogue, Registry};

    use super::*;

    #[test]
    fn buckets_start_as_soon_as_they_are_whole_and_never_before() {
        let registry = Registry::builtin();
        let spec = Catalogue(&registry).preset("bert_mini", 100, None).unwrap();
        let layout = registry.assemble(&spec).unwrap().layout;
        let weights = Weights::allocate(&mut Reference::default(), &layout).unwrap();
        let mut collective = Solo;
        let mut reduction = Reduction::new(&mut collective, &weights, Precision::F32);
        let matrices = layout.tensors().iter().filter(|tensor| tensor.shape.len() > 1);
        // A layer's fused matrix ends with its values.
        for tensor in matrices.rev().filter(|tensor| tensor.name.contains(".value.")) {
            reduction.start_whole_buckets(tensor.range.end).unwrap();
            assert!(reduction.started <= tensor.range.end);
            assert!(tensor.range.end < reduction.started + reduction.bucket_len);
        }
        assert!(reduction.started > weights.sums().len() * 3 / 4);
        assert_eq!(reduction.end_of_bucket() - reduction.started, reduction.bucket_len / TAPER);
    }
}
