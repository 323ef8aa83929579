//! Copies between the host and the adapter. wgpu moves whole words only, so an `f16` that shares its
//! word with another buffer's is written by a kernel.

use anyhow::Result;
use coord_compute::{Buffer, Element, check_copy};

use crate::allocation::{covering_words, spans};
use crate::gpu::Gpu;
use crate::kernels::HalfWord;

pub fn upload(gpu: &mut Gpu, from: &[u8], to: &Buffer) -> Result<()> {
    check_copy(to, from.len())?;
    let (words, skipped) = write_halves(gpu, to, |at| [from[at], from[at + 1]])?;
    let mut rest = &from[skipped..];
    spans(&words)?.try_for_each(|span| {
        let part;
        (part, rest) = rest.split_at(span.len());
        gpu.queue.write(part, &span)
    })
}

pub fn zero(gpu: &mut Gpu, buffer: &Buffer) -> Result<()> {
    let (words, _) = write_halves(gpu, buffer, |_| [0; 2])?;
    spans(&words)?.try_for_each(|span| gpu.queue.clear(&span))
}

pub fn download(gpu: &mut Gpu, from: &Buffer, mut to: &mut [u8]) -> Result<()> {
    check_copy(from, to.len())?;
    let (words, mut skipped) = covering_words(from)?;
    let mut receive = |bytes: &[u8]| {
        let bytes = &bytes[std::mem::take(&mut skipped)..];
        let len = bytes.len().min(to.len());
        let part;
        (part, to) = std::mem::take(&mut to).split_at_mut(len);
        part.copy_from_slice(&bytes[..len]);
    };
    spans(&words)?.try_for_each(|span| gpu.queue.read(&span, &mut receive))
}

/// Writes the halves of words at both ends, which `at` gives by their byte within `buffer`. Returns
/// the words between them, and the byte at which those start.
fn write_halves(
    gpu: &mut Gpu,
    buffer: &Buffer,
    at: impl Fn(usize) -> [u8; 2],
) -> Result<(Buffer, usize)> {
    if buffer.element() == Element::Word || buffer.is_empty() {
        return Ok((buffer.clone(), 0));
    }
    let (words, skipped) = covering_words(buffer)?;
    let mut write = |word: usize, shift, byte| {
        let bits = u16::from_le_bytes(at(byte)).into();
        gpu.launch_groups(1, HalfWord { word: &words.slice(word..word + 1), shift, bits })
    };
    let mut whole = 0..words.len();
    if skipped > 0 {
        write(0, 16, 0)?;
        whole.start += 1;
    }
    if !(skipped + buffer.bytes()).is_multiple_of(4) {
        whole.end -= 1;
        write(whole.end, 0, buffer.bytes() - 2)?;
    }
    Ok((words.slice(whole), skipped))
}
