//! What the files are wanted for, and which must not be among them.

use std::path::PathBuf;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    /// Takes the `train` split.
    #[default]
    Training,
    /// Takes `validation`, or else `test`, or else all there is.
    Evaluation,
    /// Knows no splits.
    Listing,
}

/// A file that is named alone is read in spite of them.
#[derive(Default)]
pub struct Rules {
    pub purpose: Purpose,
    /// The command's other files and folders, such as its vocabulary and its output.
    pub own: Vec<PathBuf>,
    /// The files of `--eval_file`.
    pub held_out: Vec<PathBuf>,
}
