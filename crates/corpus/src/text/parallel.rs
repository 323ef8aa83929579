//! Works on the chunks of many files on all cores.

use anyhow::Result;
use rayon::prelude::*;

use super::{FlatText, Texts};
use crate::Progress;

const BATCH_BYTES_PER_THREAD: usize = 1 << 20;
const MAX_BATCH_BYTES: usize = 32 << 20;

/// Maps the chunks of `texts` but for the first `skip`, and consumes the results in order, in
/// batches. Each comes with whether its chunk is the first of its file.
pub fn map_chunks<T: Send>(
    texts: &Texts,
    skip: u64,
    progress: Progress<'_>,
    map: impl Fn(&str) -> T + Sync,
    mut consume: impl FnMut(Vec<(T, bool)>) -> Result<()>,
) -> Result<()> {
    let mut chunks = Chunks { texts, next_file: 0, open: None, skip, progress };
    let (mut read, mut mapped) = (chunks.read_batch()?, Vec::new());
    while !read.is_empty() {
        let (mapping, done) = (std::mem::take(&mut read), std::mem::take(&mut mapped));
        // This thread consumes the batch before and reads the next while the pool maps.
        read = rayon::in_place_scope(|scope| {
            scope.spawn(|_| {
                mapped = mapping.into_par_iter().map(|(text, first)| (map(&text), first)).collect();
            });
            consume(done).and_then(|()| chunks.read_batch())
        })?;
    }
    consume(mapped)
}

struct Chunks<'a> {
    texts: &'a Texts,
    next_file: usize,
    /// The file being read, and how much of it has been reported.
    open: Option<(FlatText, u64)>,
    skip: u64,
    progress: Progress<'a>,
}

impl Chunks<'_> {
    fn read_batch(&mut self) -> Result<Vec<(String, bool)>> {
        let wanted = MAX_BATCH_BYTES.min(rayon::current_num_threads() * BATCH_BYTES_PER_THREAD);
        let (mut batch, mut bytes) = (Vec::new(), 0);
        while bytes < wanted {
            let is_first = self.open.is_none();
            if is_first && let Some(path) = self.texts.paths.get(self.next_file) {
                let options = &self.texts.options;
                self.open =
                    Some((FlatText::new(self.texts.open(path)?, options.split_sentences), 0));
                self.next_file += 1;
            }
            let Some((file, reported)) = &mut self.open else { break };
            let Some(chunk) = file.read()? else {
                self.open = None;
                continue;
            };
            if self.skip > 0 {
                self.skip -= 1;
            } else {
                // Even an empty chunk takes memory.
                bytes += chunk.text.len() + 256;
                batch.push((chunk.text.to_owned(), is_first));
            }
            (self.progress)(file.bytes_read() - std::mem::replace(reported, file.bytes_read()));
        }
        Ok(batch)
    }
}
