//! Cuts the gradients into pieces whose all-reduce starts while the backward pass goes on.

use anyhow::Result;
use coord_collective::Collective;
use coord_model::{Parameter, Weights};

/// The all-reduce of the last bucket overlaps nothing, and every bucket costs a round trip.
const BUCKETS: usize = 16;
const MAX_BUCKET_LEN: usize = 8 << 20;

/// One step's all-reduce. The cuts depend on the layout alone, so all ranks make the same calls.
pub(crate) struct Reduction<'a> {
    collective: &'a mut dyn Collective,
    weights: &'a Weights,
    bucket_len: usize,
    /// Elements whose all-reduce has started.
    started: usize,
}

impl<'a> Reduction<'a> {
    pub fn new(collective: &'a mut dyn Collective, weights: &'a Weights) -> Self {
        let bucket_len = (weights.sums().len() / BUCKETS + 1).next_power_of_two();
        Self { collective, weights, bucket_len: bucket_len.min(MAX_BUCKET_LEN), started: 0 }
    }

    /// The gradients are final up to the end of `parameter`.
    pub fn finished(&mut self, parameter: Parameter) -> Result<()> {
        self.start_whole_buckets(self.weights.layout().range(parameter).end)
    }

    /// Starts to sum all that is left, and the loss's totals with it.
    pub fn start_the_rest(mut self) -> Result<()> {
        self.start_whole_buckets(self.overlapped_len())?;
        let sums = self.weights.sums();
        self.collective.start_all_reduce(&sums.slice(self.started..sums.len()))
    }

    /// The first matrix of a model is finished last, so nothing is gained by cutting it.
    fn overlapped_len(&self) -> usize {
        let first_matrix = self.weights.layout().tensors().iter().find(|it| it.shape.len() > 1);
        first_matrix.map_or(0, |tensor| tensor.range.start)
    }

    fn start_whole_buckets(&mut self, ready: usize) -> Result<()> {
        let ready = ready.min(self.overlapped_len());
        while self.started + self.bucket_len <= ready {
            let bucket = self.weights.sums().slice(self.started..self.started + self.bucket_len);
            self.collective.start_all_reduce(&bucket)?;
            self.started += self.bucket_len;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use coord_collective::Solo;
    use coord_compute::reference::Reference;
    use coord_model::{Registry, bert};

    use super::*;

    #[test]
    fn buckets_start_as_soon_as_they_are_whole_and_never_before() {
        let task = Registry::builtin().task(&bert::preset("bert_mini", 100).unwrap()).unwrap();
        let weights = Weights::allocate(&mut Reference::default(), &*task).unwrap();
        let mut collective = Solo;
        let mut reduction = Reduction::new(&mut collective, &weights);
        let matrices = task.layout().tensors().iter().filter(|tensor| tensor.shape.len() > 1);
        // A layer's fused matrix ends with its values.
        for tensor in matrices.rev().filter(|tensor| tensor.name.contains(".value.")) {
            reduction.start_whole_buckets(tensor.range.end).unwrap();
            assert!(reduction.started <= tensor.range.end);
            assert!(tensor.range.end < reduction.started + reduction.bucket_len);
        }
        assert!(reduction.started > weights.sums().len() * 3 / 4);
    }
}
