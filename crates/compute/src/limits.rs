//! The sizes for which a backend reserves memory.

/// The largest shapes that a model will pass, from which a backend sizes its scratch memory.
/// They bound kinds of dimension, not operations, so a new operation seldom needs a new field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Rows of any operation.
    pub rows: usize,
    /// Columns of any operation, the classes of `Classify` aside.
    pub width: usize,
    pub sequences: usize,
    pub sequence_length: usize,
    pub heads: usize,
    pub head_size: usize,
    /// Rows of `Classify`.
    pub classified_rows: usize,
    pub classes: usize,
}
