//! What the files are wanted for, and which must not be among them.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use super::identity;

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

impl Rules {
    /// A test for the files of `--eval_file`, under any of their names.
    pub(super) fn held_out_test(&self) -> impl Fn(&Path) -> bool {
        let identities: HashSet<_> = self.held_out.iter().filter_map(|it| identity(it)).collect();
        move |file| match identity(file) {
            Some(identity) => identities.contains(&identity),
            // An object in S3 has only its URL.
            None => self.held_out.iter().any(|it| it == file),
        }
    }
}
