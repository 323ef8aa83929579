//! Works on the documents of many files on all cores.

use anyhow::Result;
use rayon::prelude::*;

use super::passages::{Borders, Cutter, Work};
use super::{Text, Texts};
use crate::Progress;

const BATCH_BYTES_PER_THREAD: usize = 1 << 20;
const MAX_BATCH_BYTES: usize = 32 << 20;

/// Maps the work that `texts` give but for the first `skip` pieces, and consumes the results in
/// order, in batches.
pub fn map_work<T: Send>(
    (texts, borders): (&Texts, Borders),
    skip: u64,
    progress: Progress<'_>,
    map: impl Fn(&Work) -> Result<T> + Sync,
    mut consume: impl FnMut(Vec<T>) -> Result<()>,
) -> Result<()> {
    let cutter = Cutter::new(borders);
    let mut reader = Reader { texts, next_file: 0, open: None, cutter, skip, progress };
    let (mut read, mut mapped) = (reader.read_batch()?, Ok(Vec::new()));
    while !read.is_empty() {
        let mapping = std::mem::take(&mut read);
        let done = std::mem::replace(&mut mapped, Ok(Vec::new()))?;
        // This thread consumes the batch before and reads the next while the pool maps.
        read = rayon::in_place_scope(|scope| {
            scope.spawn(|_| {
                let results: Vec<_> = mapping.into_par_iter().map(|work| map(&work)).collect();
                mapped = results.into_iter().collect();
            });
            consume(done).and_then(|()| reader.read_batch())
        })?;
    }
    consume(mapped?)
}

struct Reader<'a> {
    texts: &'a Texts,
    next_file: usize,
    /// The file being read, and how much of it has been reported.
    open: Option<(Text, u64)>,
    cutter: Cutter,
    skip: u64,
    progress: Progress<'a>,
}

impl Reader<'_> {
    fn read_batch(&mut self) -> Result<Vec<Work>> {
        let wanted = MAX_BATCH_BYTES.min(rayon::current_num_threads() * BATCH_BYTES_PER_THREAD);
        let (mut batch, mut bytes, mut has_more) = (Vec::new(), 0, true);
        while bytes < wanted && has_more {
            has_more = self.read_chunk()?;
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
            && let Some(path) = self.texts.paths.get(self.next_file)
        {
            self.open = Some((self.texts.open(path)?, 0));
            self.next_file += 1;
        }
        let Some((file, reported)) = &mut self.open else {
            self.cutter.finish();
            return Ok(false);
        };
        let name = file.name().to_owned();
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
