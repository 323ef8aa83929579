//! Keeps up with a file of JSON Lines, reading each line once unless the job goes back.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_folder::Tail;
use serde::de::DeserializeOwned;

/// What is made of a file's lines.
pub trait Summary: Default {
    type Line: DeserializeOwned;

    /// Returns whether the line, which begins at `offset`, was taken.
    fn push(&mut self, line: Self::Line, offset: u64) -> bool;
}

pub struct LogReader<T> {
    tail: Tail,
    pub summary: T,
    lines: u64,
    /// The first line that was passed over, and how many were.
    passed_over: Option<(u64, u64)>,
}

impl<T: Summary> LogReader<T> {
    pub fn new(path: PathBuf) -> Self {
        Self { tail: Tail::new(path), summary: T::default(), lines: 0, passed_over: None }
    }

    pub fn path(&self) -> &Path {
        self.tail.path()
    }

    pub fn catch_up(&mut self) -> Result<()> {
        if self.tail.restart_if_rewritten() {
            *self = Self::new(self.path().into());
        }
        self.tail.read_with_offsets(u64::MAX, |offset, line| {
            self.lines += 1;
            if !serde_json::from_slice(line).is_ok_and(|line| self.summary.push(line, offset)) {
                self.passed_over.get_or_insert((self.lines, 0)).1 += 1;
            }
        })
    }

    /// While the job is live, a last line without its end is only being written.
    pub fn damage(&self, is_live: bool) -> Option<String> {
        let is_torn = !is_live && self.tail.has_unread_bytes();
        let (first, count) = self.passed_over.or(is_torn.then_some((self.lines + 1, 0)))?;
        let count = count + u64::from(is_torn);
        let file = self.path().file_name()?.display();
        let others = if count > 1 { format!(", with {} more", count - 1) } else { String::new() };
        Some(format!("{file}:{first} is damaged or out of order, and is left out{others}"))
    }
}
