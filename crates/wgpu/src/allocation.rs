//! Memory on an adapter. A wgpu buffer often has at most 2 GiB, so a larger allocation is several
//! chunks, whose borders lie between its matrices.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use anyhow::{Context, Result, bail};
use coord_compute::{Buffer, Storage};
use wgpu::{BufferDescriptor, BufferUsages, ErrorFilter};

const WORD: u64 = 4;
/// A border with nothing to keep whole is a multiple of this, and so of any likely row.
const ROUND_BORDER: u64 = 1 << 16;

pub struct Chunk {
    /// No other chunk ever has it.
    pub id: u64,
    pub buffer: wgpu::Buffer,
    /// Within the allocation.
    bytes: Range<u64>,
}

struct Chunks {
    chunks: Vec<Chunk>,
    has_released: Arc<AtomicBool>,
}

impl Drop for Chunks {
    fn drop(&mut self) {
        self.has_released.store(true, Ordering::Relaxed);
    }
}

#[derive(Clone)]
struct Allocation(Arc<Chunks>);

impl Storage for Allocation {}

/// Bytes within one chunk.
pub struct Span<'a> {
    pub chunk: &'a Chunk,
    pub bytes: Range<u64>,
}

impl Span<'_> {
    pub fn len(&self) -> usize {
        (self.bytes.end - self.bytes.start) as usize
    }
}

/// Zeroed words. `whole` are the ranges of bytes that no border may cross. `has_released` is set
/// when they are no longer needed.
pub fn allocate(
    device: &wgpu::Device,
    words: usize,
    whole: &[Range<u64>],
    has_released: &Arc<AtomicBool>,
) -> Result<Buffer> {
    static NEXT_ID: AtomicU64 = AtomicU64::new(0);
    let size = (words.max(1) as u64).saturating_mul(WORD);
    let chunk = |bytes: Range<u64>| {
        let scope = device.push_error_scope(ErrorFilter::OutOfMemory);
        let buffer = device.create_buffer(&BufferDescriptor {
            label: None,
            size: bytes.end - bytes.start,
            usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        if pollster::block_on(scope.pop()).is_some() {
            bail!(
                "the GPU has no room for {} MiB more. End other programs that use it, or give a \
                 smaller --micro_batch_size",
                size.div_ceil(1 << 20)
            );
        }
        Ok(Chunk { id: NEXT_ID.fetch_add(1, Ordering::Relaxed), buffer, bytes })
    };
    let ranges = cut(size, device.limits().max_buffer_size, whole)?;
    let chunks = ranges.into_iter().map(chunk).collect::<Result<_>>()?;
    let chunks = Chunks { chunks, has_released: has_released.clone() };
    Ok(Buffer::new(Allocation(Arc::new(chunks)), words))
}

fn cut(size: u64, most: u64, whole: &[Range<u64>]) -> Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut start = 0;
    while size - start > most {
        let unit = if whole.is_empty() { ROUND_BORDER } else { WORD };
        let mut end = (start + most) / unit * unit;
        while let Some(crossed) = whole.iter().find(|it| it.start < end && end < it.end) {
            end = crossed.start / WORD * WORD;
        }
        if end <= start {
            bail!(
                "a buffer of this adapter has at most {} MiB, and the model needs more in one \
                 piece. Give a smaller --micro_batch_size, --zero_stage 1 or --precision fp16",
                most >> 20
            );
        }
        ranges.push(start..end);
        start = end;
    }
    ranges.push(start..size);
    Ok(ranges)
}

fn locate(buffer: &Buffer) -> Result<(&Allocation, Range<u64>)> {
    let (allocation, range) = buffer.storage().context("the buffer is not on a wgpu adapter")?;
    let size = buffer.element().bytes() as u64;
    Ok((allocation, range.start as u64 * size..range.end as u64 * size))
}

/// The parts of `buffer`, in order. None is empty.
pub fn spans(buffer: &Buffer) -> Result<impl Iterator<Item = Span<'_>>> {
    let (Allocation(all), bytes) = locate(buffer)?;
    Ok(all.chunks.iter().filter_map(move |chunk| {
        let (start, end) = (bytes.start.max(chunk.bytes.start), bytes.end.min(chunk.bytes.end));
        let first = chunk.bytes.start;
        (start < end).then(|| Span { chunk, bytes: start - first..end - first })
    }))
}

/// The words in which `buffer` lies, and how many bytes into them it starts.
pub fn covering_words(buffer: &Buffer) -> Result<(Buffer, usize)> {
    let (allocation, bytes) = locate(buffer)?;
    let [first, end] = [bytes.start / WORD, bytes.end.div_ceil(WORD)].map(|it| it as usize);
    Ok((Buffer::new(allocation.clone(), end).slice(first..end), (bytes.start % WORD) as usize))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn borders_lie_between_matrices_also_where_those_overlap() {
        assert_eq!(cut(100, 100, &[0..40, 40..100]).unwrap().len(), 1);
        assert_eq!(cut(200, 100, &[0..40, 40..120, 128..200]).unwrap(), [0..40, 40..128, 128..200]);
        assert_eq!(cut(160, 100, &[64..96, 80..160, 0..60]).unwrap(), [0..64, 64..160]);
        let error = cut(200, 100, &[0..80, 60..160]).unwrap_err();
        assert!(error.to_string().contains("in one piece"), "{error}");
        let gib = 1 << 30;
        let round = 2 * gib - ROUND_BORDER;
        assert_eq!(cut(3 * gib, 2 * gib - 1, &[]).unwrap(), [0..round, round..3 * gib]);
    }
}
