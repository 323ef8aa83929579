//! State in host memory, which a checkpoint's writer reads where it lies. Weights and optimizer state
//! stay as they are until the end of the next step, and only what is unwritten by then is copied aside.

use std::sync::{Mutex, MutexGuard, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use coord_checkpoint::Values;
use coord_compute::Buffer;

/// Elements that are read at a time. Training never waits for more than their copy.
const CHUNK: usize = 1 << 16;

/// A writer is waited for while it takes so many chunks in each such time, which is 50 MB/s.
const FAST: (usize, Duration) = (40, Duration::from_millis(200));

enum Chunk {
    Shared {
        buffer: Buffer,
        was_read: bool,
    },
    Copied(Vec<f32>),
    /// With the reason.
    Gone(&'static str),
}

const WRITTEN: Chunk = Chunk::Gone("it has been written already");

/// One tensor, as it was when this view of it was taken.
pub(crate) struct CopyOnWrite(Vec<Mutex<Chunk>>);

impl CopyOnWrite {
    pub fn new(tensor: &Buffer) -> Self {
        let chunk = |start: usize| {
            let buffer = tensor.slice(start..tensor.len().min(start + CHUNK));
            Mutex::new(Chunk::Shared { buffer, was_read: false })
        };
        Self((0..tensor.len()).step_by(CHUNK).map(chunk).collect())
    }

    /// After this, the tensor may change.
    pub fn detach(&self) {
        for mut chunk in self.chunks() {
            *chunk = match &*chunk {
                Chunk::Shared { was_read: true, .. } => WRITTEN,
                Chunk::Shared { buffer, .. } => copy_of(buffer).map_or(
                    Chunk::Gone("the host had too little memory for a copy"),
                    Chunk::Copied,
                ),
                Chunk::Copied(_) | Chunk::Gone(_) => continue,
            };
        }
    }

    fn chunks(&self) -> impl Iterator<Item = MutexGuard<'_, Chunk>> {
        self.0.iter().map(|chunk| chunk.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Returns once all `views` have been read, or their writer is too slow to wait for.
pub(crate) fn await_fast_writer(views: &[Weak<CopyOnWrite>]) {
    let is_unread =
        |chunk: &MutexGuard<'_, Chunk>| matches!(**chunk, Chunk::Shared { was_read: false, .. });
    let unread = || -> usize {
        views.iter().filter_map(Weak::upgrade).map(|it| it.chunks().filter(is_unread).count()).sum()
    };
    let (chunks, period) = FAST;
    let (mut left, mut since) = (unread(), Instant::now());
    while left > chunks && since.elapsed() < period {
        std::thread::sleep(period / 20);
        let now_left = unread();
        if now_left + chunks <= left {
            (left, since) = (now_left, Instant::now());
        }
    }
}

fn copy_of(buffer: &Buffer) -> Result<Vec<f32>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(buffer.len())?;
    copy.extend_from_slice(&buffer.host_read()?);
    Ok(copy)
}

impl Values for CopyOnWrite {
    fn each_run(&self, take: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let mut run = Vec::new();
        for mut chunk in self.chunks() {
            run.clear();
            match &mut *chunk {
                Chunk::Shared { buffer, was_read } => {
                    run.extend_from_slice(&buffer.host_read()?);
                    *was_read = true;
                }
                Chunk::Copied(values) => {
                    run = std::mem::take(values);
                    *chunk = WRITTEN;
                }
                Chunk::Gone(reason) => bail!("training has moved on from this state, and {reason}"),
            }
            // A slow disk must not hold up `detach`.
            drop(chunk);
            take(&run)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use coord_compute::HostStorage;

    use super::*;

    #[test]
    fn detaching_in_the_middle_of_a_write_copies_only_the_rest_until_it_is_written() {
        let expected: Vec<f32> = (0..2 * CHUNK + 5).map(|index| index as f32).collect();
        let tensor = HostStorage::allocate(expected.len()).unwrap();
        tensor.host_write().unwrap().copy_from_slice(&expected);
        let view = CopyOnWrite::new(&tensor);
        let mut written = Vec::new();
        let mut copies = Vec::new();
        view.each_run(&mut |run| {
            written.extend_from_slice(run);
            view.detach();
            tensor.host_write()?.fill(-1.0f32);
            copies.push(view.chunks().filter(|chunk| matches!(**chunk, Chunk::Copied(_))).count());
            Ok(())
        })
        .unwrap();
        assert!(written == expected);
        assert_eq!(copies, [2, 1, 0]);
        let again = view.each_run(&mut |_| Ok(())).unwrap_err();
        assert!(again.to_string().contains("written already"), "{again}");
    }
}
