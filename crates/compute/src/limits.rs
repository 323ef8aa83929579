//! The sizes for which a backend reserves memory.

/// The largest shapes that a model will pass, from which a backend sizes its scratch memory.
/// They bound kinds of dimension, not operations, so a new operation seldom needs a new field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Rows of any operation.
    pub rows: usize,
    /// Columns of any operation, the classes of `Classify` aside.
    pub width: usize,
    /// It may be as many as the rows, since a packed document may be one token long.
    pub sequences: usize,
    pub sequence_length: usize,
    /// Of queries.
    pub heads: usize,
    pub head_size: usize,
    /// Whether any attention has a position bias.
    pub position_bias: bool,
    /// Rows of `Classify`.
    pub classified_rows: usize,
    pub classes: usize,
}
