//! A part of the state that is loaded, sent and saved as one: some weights, in one buffer, and a
//! buffer for each kind of state that their optimizer keeps.

use std::collections::HashMap;
use std::sync::Arc;

use coord_job::Algorithm;
use coord_model::{Layout, StoredTensor};
use coord_optim::state_layouts;

/// A tensor of a checkpoint, or a range of its rows.
#[derive(Clone)]
pub(crate) struct Slice {
    /// With the slice's own shape, and its range in the buffer.
    pub tensor: StoredTensor,
    /// Which of the piece's buffers has it. The first has the weights.
    pub buffer: usize,
    /// The place of its weights among the model's tensors.
    pub index: usize,
    /// The element of the whole tensor at which it starts.
    pub first: usize,
}

pub(crate) struct Piece {
    pub layout: Arc<Layout>,
    /// In the order of a checkpoint.
    pub slices: Vec<Slice>,
    /// Of its buffers.
    pub lens: Vec<usize>,
}

impl Piece {
    /// `layout` has some of the `model`'s tensors.
    pub fn new(model: &Layout, layout: Arc<Layout>, algorithm: Algorithm) -> Self {
        let indices: HashMap<_, _> = model.tensors().iter().map(|it| &*it.name).zip(0..).collect();
        Self::located(layout, algorithm, |name| (indices[name], 0))
    }

    /// `locate` gives a [`Slice`]'s index and first element, from the name of its weights.
    pub fn located(
        layout: Arc<Layout>,
        algorithm: Algorithm,
        locate: impl Fn(&str) -> (usize, usize),
    ) -> Self {
        let slice = |tensor: &StoredTensor, buffer, prefix: usize| {
            let (index, first) = locate(&tensor.name[prefix..]);
            Slice { tensor: tensor.clone(), buffer, index, first }
        };
        let mut slices: Vec<_> = layout.tensors().iter().map(|it| slice(it, 0, 0)).collect();
        let mut lens = vec![layout.buffer_len()];
        for state in state_layouts(algorithm, &layout) {
            slices
                .extend(state.tensors.iter().map(|it| slice(it, lens.len(), state.name.len() + 1)));
            lens.push(state.len);
        }
        Self { layout, slices, lens }
    }

    /// Of all its buffers.
    pub fn bytes(&self) -> u64 {
        (self.lens.iter().sum::<usize>() * size_of::<f32>()) as u64
    }

    /// Where a slice starts when the buffers lie end to end, in elements.
    pub fn start_of(&self, slice: &Slice) -> usize {
        self.lens[..slice.buffer].iter().sum::<usize>() + slice.tensor.range.start
    }
}
