//! Works on the documents of many files on all cores.

use std::path::PathBuf;

use anyhow::Result;
use coord_job::OrRefuse;
use rayon::prelude::*;

use super::passages::{Borders, Cutter, Work};
use super::{Text, Texts};
use crate::Progress;

const BATCH_BYTES_PER_THREAD: usize = 1 << 20;
const MAX_BATCH_BYTES: usize = 32 << 20;

/// Maps the work that `texts` give but for the first `skip` pieces, and consumes the results in
/// order, in batches. An error in reading or mapping is a `Refusal`.
pub fn map_work<T: Send>(
    texts: &Texts,
    borders: Borders,
    skip: u64,
    progress: Progress<'_>,
    map: impl Fn(&Work) -> Result<T> + Sync,
    mut consume: impl FnMut(Vec<T>) -> Result<()>,
) -> Result<()> {
    let files = texts.paths.iter();
    let cutter = Cutter::new(borders);
    let mut batcher = Batcher { texts, files, open: None, cutter, skip, progress };
    let mut read = batcher.read_batch()?;
    let mut mapped = Ok(Vec::new());
    while !read.is_empty() {
        let mapping = std::mem::take(&mut read);
        let done = std::mem::replace(&mut mapped, Ok(Vec::new()))?;
        // This thread consumes the batch before and reads the next while the pool maps.
        read = rayon::in_place_scope(|scope| {
            scope.spawn(|_| {
                let results: Vec<_> = mapping.into_par_iter().map(|work| map(&work)).collect();
                mapped = results.into_iter().collect::<Result<_>>().or_refuse();
            });
            consume(done).and_then(|()| batcher.read_batch())
        })?;
    }
    consume(mapped?)
}

struct Batcher<'a> {
    texts: &'a Texts,
    /// Those that are yet to be opened.
    files: std::slice::Iter<'a, PathBuf>,
    /// The file being read, and how much of it has been reported.
    open: Option<(Text, u64)>,
    cutter: Cutter,
    skip: u64,
    progress: Progress<'a>,
}

impl Batcher<'_> {
    fn read_batch(&mut self) -> Result<Vec<Work>> {
        let wanted = MAX_BATCH_BYTES.min(rayon::current_num_threads() * BATCH_BYTES_PER_THREAD);
        let mut batch = Vec::new();
        let mut bytes = 0;
        let mut has_more = true;
        while bytes < wanted && has_more {
            has_more = self.read_chunk().or_refuse()?;
            for work in self.cutter.ready.drain(..) {
                if self.skip > 0 {
                    self.skip -= 1;
                } else {
                    bytes += work.bytes();
                    batch.push(work);
                }
            }
        }
        Ok(batch)
    }

    /// False at the end of the last file.
    fn read_chunk(&mut self) -> Result<bool> {
        if self.open.is_none()
            && let Some(path) = self.files.next()
        {
            self.open = Some((self.texts.open(path)?, 0));
        }
        let Some((file, reported)) = &mut self.open else {
            self.cutter.finish();
            return Ok(false);
        };
        let name = file.name.clone();
        if let Some(chunk) = file.read()? {
            self.cutter.add(chunk, &name);
            (self.progress)(file.bytes_read() - std::mem::replace(reported, file.bytes_read()));
        } else {
            self.cutter.end_file();
            self.open = None;
        }
        Ok(true)
    }
}
