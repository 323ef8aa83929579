//! Where each parameter lies in the flat buffers of values and gradients.
//!
//! Matrices come first, last declared first, which is the order in which a backward pass finishes
//! their gradients: what is ready for the all-reduce is always a prefix. Biases and gains follow,
//! so that weight decay, which spares them, also applies to a prefix.

use std::ops::Range;

use crate::Init;

/// Elements in 64 bytes of `f32`, and so in 32 bytes of a 16-bit format.
pub(crate) const ALIGNMENT: usize = 16;

/// Names a parameter of a [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameter(pub(crate) usize);

impl Parameter {
    /// Its place among [`Layout::parameters`].
    pub fn index(self) -> usize {
        self.0
    }
}

/// A parameter is stored as one tensor, or as several that lie one after another.
#[derive(Clone, Debug)]
pub struct Declaration {
    /// The name and the shape of each. All are matrices, or all are vectors.
    pub tensors: Vec<(String, Vec<usize>)>,
    pub init: Init,
    /// Whether files hold the transpose of the matrix.
    pub transposed: bool,
    /// Whether it is the matrix of a linear layer, and so neither a table nor a vector.
    pub is_hidden_matrix: bool,
}

impl Declaration {
    pub fn new(names: Vec<String>, shape: &[usize], init: Init) -> Self {
        let tensors = names.into_iter().map(|name| (name, shape.to_vec())).collect();
        Self { tensors, init, transposed: false, is_hidden_matrix: false }
    }

    fn len(&self) -> usize {
        self.tensors.iter().map(|(_, shape)| shape.iter().product::<usize>()).sum()
    }

    fn is_matrix(&self) -> bool {
        self.tensors.iter().any(|(_, shape)| shape.len() > 1)
    }
}

/// A tensor as checkpoints name it.
#[derive(Clone, Debug)]
pub struct StoredTensor {
    pub name: String,
    pub shape: Vec<usize>,
    pub range: Range<usize>,
    pub init: Init,
    /// Whether its range holds the transpose of the matrix that files hold, whose shape is `shape`.
    pub transposed: bool,
    pub is_hidden_matrix: bool,
}

impl StoredTensor {
    /// Of a matrix.
    pub fn shape_in_memory(&self) -> [usize; 2] {
        let [rows, columns] = [self.shape[0], self.shape[1]];
        if self.transposed { [columns, rows] } else { [rows, columns] }
    }

    /// Puts `values`, as a file holds them, in the order of the flat buffers.
    pub fn arrange(&self, values: &mut [f32]) {
        if self.transposed {
            values.copy_from_slice(&coord_checkpoint::transpose(values, self.shape[1]));
        }
    }
}

#[derive(Clone, Debug)]
pub struct Layout {
    declarations: Vec<Declaration>,
    ranges: Vec<Range<usize>>,
    tensors: Vec<StoredTensor>,
    decayed_len: usize,
    buffer_len: usize,
}

impl Layout {
    pub fn new(declarations: &[Declaration]) -> Self {
        let mut ranges = vec![0..0; declarations.len()];
        let mut end = 0;
        let mut place_all = |matrices: bool| {
            for (declaration, range) in declarations.iter().zip(&mut ranges).rev() {
                if declaration.is_matrix() == matrices {
                    *range = end..end + declaration.len();
                    end = range.end.next_multiple_of(ALIGNMENT);
                }
            }
            end
        };
        let decayed_len = place_all(true);
        let buffer_len = place_all(false);
        let tensors = declarations.iter().zip(&ranges).flat_map(stored_tensors).collect();
        Self { declarations: declarations.to_vec(), ranges, tensors, decayed_len, buffer_len }
    }

    /// One that has only these parameters, in this order.
    pub fn subset(&self, parameters: &[Parameter]) -> Self {
        Self::new(&Vec::from_iter(parameters.iter().map(|it| self.declarations[it.0].clone())))
    }

    /// One that has only so many of a matrix's `rows`, as they lie in memory.
    pub fn of_rows(matrix: &StoredTensor, rows: usize) -> Self {
        let StoredTensor { init, transposed, is_hidden_matrix, .. } = *matrix;
        let tensors = vec![(matrix.name.clone(), vec![rows, matrix.shape_in_memory()[1]])];
        Self::new(&[Declaration { tensors, init, transposed, is_hidden_matrix }])
    }

    pub fn is_hidden_matrix(&self, parameter: Parameter) -> bool {
        self.declarations[parameter.0].is_hidden_matrix
    }

    /// In the order of declaration.
    pub fn parameters(&self) -> impl Iterator<Item = Parameter> + use<> {
        (0..self.ranges.len()).map(Parameter)
    }

    pub fn range(&self, parameter: Parameter) -> Range<usize> {
        self.ranges[parameter.0].clone()
    }

    /// In the order of declaration.
    pub fn tensors(&self) -> &[StoredTensor] {
        &self.tensors
    }

    /// Elements at the start of a flat buffer that belong to matrices.
    pub fn decayed_len(&self) -> usize {
        self.decayed_len
    }

    /// Elements in a flat buffer. The gaps that alignment leaves hold zeros.
    pub fn buffer_len(&self) -> usize {
        self.buffer_len
    }

    pub fn parameter_count(&self) -> u64 {
        self.ranges.iter().map(|range| range.len() as u64).sum()
    }
}

fn stored_tensors(
    (declaration, range): (&Declaration, &Range<usize>),
) -> impl Iterator<Item = StoredTensor> {
    let mut end = range.start;
    declaration.tensors.iter().cloned().map(move |(name, mut shape)| {
        let start = end;
        end += shape.iter().product::<usize>();
        if declaration.transposed {
            shape.reverse();
        }
        let Declaration { init, transposed, is_hidden_matrix, .. } = *declaration;
        StoredTensor { name, shape, range: start..end, init, transposed, is_hidden_matrix }
    })
}
