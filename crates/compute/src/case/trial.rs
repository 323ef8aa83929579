//! One run of one case on one backend: it makes the case's buffers and reads them back.

use anyhow::{Result, ensure};
use bytemuck::{Pod, cast_slice};
use coord_job::Precision;
use coord_job::random::derive;

use super::Case;
use super::formats::{decode, encode, rounded};
use crate::buffer::Store;
use crate::{Backend, Buffer, Dropout, Element};

/// A NaN in every format, so that reading an output or the memory around a buffer spoils the
/// result.
const POISON: [u8; 4] = 0x7fed_7fed_u32.to_le_bytes();
/// Bytes on each side of a buffer, which keep an allocation's alignment.
const GUARD: usize = 256;

#[derive(Clone, Copy)]
pub enum Placement {
    Aligned,
    Unaligned,
}

/// How a buffer must compare with the reference's after the run.
#[derive(Clone, Copy)]
pub enum Expect {
    Exact,
    Close,
    /// Close, give or take so many roundings to the precision under test.
    Rounded(u32),
    /// Likewise, in rows of `width`, some of which sum far larger terms than the rest.
    RoundedByRow {
        times: u32,
        width: usize,
    },
    Scratch,
}

pub struct Observed {
    pub name: &'static str,
    pub expect: Expect,
    pub values: Vec<f32>,
}

struct Guarded {
    name: &'static str,
    expect: Expect,
    allocation: Buffer,
    start: usize,
}

pub struct Trial<'a> {
    pub backend: &'a mut dyn Backend,
    /// The precision under test. Activations are rounded to it for the reference too.
    pub precision: Precision,
    placement: Placement,
    draws: u64,
    buffers: Vec<Guarded>,
}

impl Trial<'_> {
    pub fn run(
        backend: &mut dyn Backend,
        placement: Placement,
        case: &Case,
    ) -> Result<Vec<Observed>> {
        Self::run_for(backend.precision(), backend, placement, case)
    }

    /// Runs a backend on the values that one of another precision would get.
    pub fn run_for(
        precision: Precision,
        backend: &mut dyn Backend,
        placement: Placement,
        case: &Case,
    ) -> Result<Vec<Observed>> {
        let mut trial = Trial { backend, precision, placement, draws: 0, buffers: Vec::new() };
        (case.body)(&mut trial)?;
        trial.buffers.iter().map(|buffer| buffer.observe(trial.backend)).collect()
    }

    fn draw(&mut self) -> u64 {
        self.draws += 1;
        derive(0, self.draws)
    }

    /// Random numbers between `-spread` and `spread`.
    pub fn values(&mut self, len: usize, spread: f32) -> Vec<f32> {
        (0..len).map(|_| ((self.draw() >> 40) as f32 / (1 << 23) as f32 - 1.0) * spread).collect()
    }

    pub fn indices(&mut self, len: usize, below: usize) -> Vec<u32> {
        (0..len).map(|_| (self.draw() % below as u64) as u32).collect()
    }

    /// A buffer of `f32` or `u32`.
    pub fn buffer<T: Pod>(
        &mut self,
        name: &'static str,
        expect: Expect,
        values: &[T],
    ) -> Result<Buffer> {
        self.guarded(name, expect, Element::Word, cast_slice(values))
    }

    /// A buffer in the backend's compute type, as are all whose method does not start with `f32`.
    pub fn tensor(&mut self, name: &'static str, expect: Expect, values: &[f32]) -> Result<Buffer> {
        let element = self.backend.compute_type();
        self.guarded(name, expect, element, &encode(element, &rounded(self.precision, values)))
    }

    fn guarded(
        &mut self,
        name: &'static str,
        expect: Expect,
        element: Element,
        bytes: &[u8],
    ) -> Result<Buffer> {
        let size = element.bytes();
        let start = match self.placement {
            Placement::Aligned => GUARD,
            Placement::Unaligned => GUARD + size * (1 + self.buffers.len() % 3),
        };
        let end = start + bytes.len();
        let mut contents = POISON[..size].repeat((end + GUARD) / size);
        contents[start..end].copy_from_slice(bytes);
        let allocation = self.backend.allocate_as(element, contents.len() / size)?;
        self.backend.upload(&contents, &allocation)?;
        let buffer = allocation.slice(start / size..end / size);
        self.buffers.push(Guarded { name, expect, allocation, start });
        Ok(buffer)
    }

    pub fn f32_random(
        &mut self,
        name: &'static str,
        expect: Expect,
        len: usize,
        spread: f32,
    ) -> Result<Buffer> {
        let values = self.values(len, spread);
        self.buffer(name, expect, &values)
    }

    /// Random values that the operation must leave alone.
    pub fn f32_input(&mut self, name: &'static str, len: usize, spread: f32) -> Result<Buffer> {
        self.f32_random(name, Expect::Exact, len, spread)
    }

    /// Random values that the operation changes or adds to.
    pub fn f32_updated(&mut self, name: &'static str, len: usize, spread: f32) -> Result<Buffer> {
        self.f32_random(name, Expect::Close, len, spread)
    }

    /// Poison that the operation must overwrite.
    pub fn f32_output(&mut self, name: &'static str, len: usize) -> Result<Buffer> {
        self.buffer(name, Expect::Close, &vec![POISON; len])
    }

    pub fn random(
        &mut self,
        name: &'static str,
        expect: Expect,
        len: usize,
        spread: f32,
    ) -> Result<Buffer> {
        let values = self.values(len, spread);
        self.tensor(name, expect, &values)
    }

    pub fn input(&mut self, name: &'static str, len: usize, spread: f32) -> Result<Buffer> {
        self.random(name, Expect::Exact, len, spread)
    }

    pub fn output(&mut self, name: &'static str, expect: Expect, len: usize) -> Result<Buffer> {
        self.tensor(name, expect, &vec![f32::NAN; len])
    }

    /// A buffer that the operation overwrites or adds to.
    pub fn stored(
        &mut self,
        name: &'static str,
        expect: Expect,
        len: usize,
        store: Store,
    ) -> Result<Buffer> {
        match store {
            Store::Overwrite => self.output(name, expect, len),
            Store::Add => self.random(name, expect, len, 1.0),
        }
    }

    /// What [`Self::dropout`] takes.
    pub fn origins(&mut self, rows: usize) -> Result<Buffer> {
        let origins = self.indices(2 * rows, 70_000);
        self.buffer("origins", Expect::Exact, &origins)
    }

    pub fn dropout(origins: &Buffer) -> Dropout<'_> {
        Dropout { rate: 0.3, key: 0xfedc_ba98_7654_3210, origins }
    }
}

impl Guarded {
    fn observe(&self, backend: &mut dyn Backend) -> Result<Observed> {
        let Self { name, expect, start, .. } = *self;
        let element = self.allocation.element();
        let mut contents = vec![0; self.allocation.bytes()];
        backend.download(&self.allocation, &mut contents)?;
        let end = contents.len() - GUARD;
        let size = element.bytes();
        let mut guards = contents[..start].chunks(size).chain(contents[end..].chunks(size));
        ensure!(
            guards.all(|bytes| *bytes == POISON[..size]),
            "memory next to {name} was overwritten"
        );
        Ok(Observed { name, expect, values: decode(element, &contents[start..end]) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::Reference;

    #[test]
    fn a_write_beside_a_buffer_is_caught() {
        let body = |trial: &mut Trial<'_>| {
            trial.f32_output("output", 3)?;
            trial.backend.zero(&trial.buffers[0].allocation.prefix(1))
        };
        let case = Case { name: String::new(), tolerance: 0.0, body: Box::new(body) };
        let error = Trial::run(&mut Reference::default(), Placement::Aligned, &case).err().unwrap();
        assert_eq!(error.to_string(), "memory next to output was overwritten");
    }
}
