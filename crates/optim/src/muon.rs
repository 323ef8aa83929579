//! Muon, for the matrices of linear layers.

use coord_compute::ops::MuonUpdate;
use coord_job::Algorithm;
use coord_model::{Layout, StoredTensor};

use crate::rule::{Rule, Takes};

/// PyTorch's default.
const MOMENTUM: f32 = 0.95;
/// The root mean square of AdamW's steps. With it, one rate and one decay suit both (Liu et al.
/// 2025, and PyTorch's `match_rms_adamw`).
const ADAMW_RMS: f64 = 0.2;
/// The scratch of a batch, in elements. Its products then have hundreds of tiles, which fill a card.
const BATCH_SCRATCH: usize = 32 << 20;

pub static MUON: Rule = Rule {
    state: &["m"],
    takes: Takes::Batch(most_in_a_batch),
    update: |backend, arguments| {
        let shape = arguments.first_tensor.shape_in_memory();
        let scratch = arguments.starts.len() * MuonUpdate::scratch_elements(shape);
        backend.muon_update(MuonUpdate {
            shape,
            starts: arguments.starts,
            parameters: &arguments.parameters,
            working: arguments.working.as_ref(),
            grads: &arguments.grads,
            momentum: &arguments.state[0],
            scratch: &arguments.scratch.prefix(scratch),
            grad_scale: arguments.grad_scale as f32,
            learning_rate: arguments.update.learning_rate as f32,
            beta: MOMENTUM,
            step_size: (ADAMW_RMS * (shape[0].max(shape[1]) as f64).sqrt()) as f32,
            weight_decay: arguments.weight_decay as f32,
            products: arguments.update.products,
        })
    },
};

fn scratch_for(matrix: &StoredTensor) -> usize {
    MuonUpdate::scratch_elements(matrix.shape_in_memory())
}

fn most_in_a_batch(matrix: &StoredTensor, is_batched: bool) -> usize {
    if is_batched { (BATCH_SCRATCH / scratch_for(matrix)).max(1) } else { 1 }
}

/// The elements of the compute type that an algorithm works in, besides its state.
pub fn scratch_len(algorithm: Algorithm, model: &Layout, is_batched: bool) -> usize {
    let matrices = || model.tensors().iter().filter(|it| it.is_hidden_matrix);
    let of_batch = |matrix: &StoredTensor| {
        let alike = matrices().filter(|it| it.shape_in_memory() == matrix.shape_in_memory());
        alike.take(most_in_a_batch(matrix, is_batched)).count() * scratch_for(matrix)
    };
    if algorithm == Algorithm::Muon { matrices().map(of_batch).max().unwrap_or(0) } else { 0 }
}
