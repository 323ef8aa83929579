//! Collects what the layers of a model need, before any memory is taken.

use crate::layout::{ALIGNMENT, Declaration};
use crate::{ArenaLen, Init, Layout, Parameter};

/// A part of the arena.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Region {
    Activations,
    /// Words in every precision.
    Words,
    /// Activations that several stretches of layers keep there in turn.
    Shared,
}

/// Room in the arena for up to `rows` rows.
#[derive(Clone, Copy, Debug)]
pub struct Matrix {
    pub(crate) region: Region,
    pub(crate) offset: usize,
    pub(crate) rows: usize,
    pub(crate) width: usize,
}

impl Matrix {
    /// The same room, for narrower rows.
    pub fn narrowed(self, width: usize) -> Self {
        assert!(width <= self.width);
        Self { width, ..self }
    }
}

/// A place in the model where dropout applies, with masks of its own.
#[derive(Clone, Copy, Debug)]
pub struct DropoutSite {
    pub(crate) place: u64,
    pub(crate) rate: f32,
}

/// Layers declare themselves here in the order of the forward pass. That order keys the initial
/// weights and the dropout masks, so changing it changes every run.
#[derive(Default)]
pub struct Blueprint {
    declarations: Vec<Declaration>,
    arena_len: ArenaLen,
    dropout_sites: u64,
    /// While matrices go to [`Region::Shared`]: where the next one starts.
    shared_end: Option<usize>,
}

impl Blueprint {
    /// One parameter, which checkpoints store as a tensor of `shape` for each name, one after
    /// another. Weight decay applies unless the shape is a vector's.
    pub fn parameter(&mut self, names: Vec<String>, shape: &[usize], init: Init) -> Parameter {
        self.declarations.push(Declaration {
            names,
            shape: shape.to_vec(),
            init,
            transposed: false,
        });
        Parameter(self.declarations.len() - 1)
    }

    /// Has files hold the transpose of a matrix.
    pub fn store_transposed(&mut self, matrix: Parameter) {
        let declaration = &mut self.declarations[matrix.0];
        declaration.shape.reverse();
        declaration.transposed = true;
    }

    /// Room for activations or their gradients, in the backend's precision.
    pub fn matrix(&mut self, rows: usize, width: usize) -> Matrix {
        let (region, end) = match &mut self.shared_end {
            Some(end) => (Region::Shared, end),
            None => (Region::Activations, &mut self.arena_len.activations),
        };
        Matrix { region, offset: append(end, rows * width), rows, width }
    }

    /// Until [`Self::end_sharing`], matrices take the room that those of earlier such stretches had.
    pub(crate) fn begin_sharing(&mut self) {
        self.shared_end = Some(0);
    }

    pub(crate) fn end_sharing(&mut self) {
        self.arena_len.shared = self.arena_len.shared.max(self.shared_end.take().unwrap_or(0));
    }

    /// Room for `f32` statistics or `u32` indices, whatever the precision.
    pub fn words(&mut self, rows: usize, width: usize) -> Matrix {
        let offset = append(&mut self.arena_len.words, rows * width);
        Matrix { region: Region::Words, offset, rows, width }
    }

    pub fn dropout(&mut self, rate: f32) -> DropoutSite {
        self.dropout_sites += 1;
        DropoutSite { place: self.dropout_sites - 1, rate }
    }

    pub fn layout(&self) -> Layout {
        Layout::new(&self.declarations)
    }

    pub fn arena_len(&self) -> ArenaLen {
        self.arena_len
    }
}

/// Returns where `len` more elements start.
fn append(end: &mut usize, len: usize) -> usize {
    std::mem::replace(end, *end + len.next_multiple_of(ALIGNMENT))
}
