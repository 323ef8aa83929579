//! One run of one case on one backend: it makes the case's buffers and reads them back.

use anyhow::{Result, ensure};
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use coord_job::random::derive;

use super::cases::Case;
use crate::{Backend, Buffer};

/// A NaN, so that reading an output or the memory around a buffer spoils the result.
const POISON: u32 = 0x7fc0_dead;
/// Elements on each side of a buffer: 256 bytes, which keeps an allocation's alignment.
const GUARD: usize = 64;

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
        let mut trial = Trial { backend, placement, draws: 0, buffers: Vec::new() };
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

    pub fn buffer<T: Pod>(
        &mut self,
        name: &'static str,
        expect: Expect,
        values: &[T],
    ) -> Result<Buffer> {
        let start = match self.placement {
            Placement::Aligned => GUARD,
            Placement::Unaligned => GUARD + 1 + self.buffers.len() % 3,
        };
        let range = start..start + values.len();
        let mut contents = vec![POISON; range.end + GUARD];
        contents[range.clone()].copy_from_slice(cast_slice(values));
        let allocation = self.backend.allocate(contents.len())?;
        self.backend.upload(cast_slice(&contents), &allocation)?;
        let buffer = allocation.slice(range);
        self.buffers.push(Guarded { name, expect, allocation, start });
        Ok(buffer)
    }

    pub fn random(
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
    pub fn input(&mut self, name: &'static str, len: usize, spread: f32) -> Result<Buffer> {
        self.random(name, Expect::Exact, len, spread)
    }

    /// Random values that the operation changes or adds to.
    pub fn updated(&mut self, name: &'static str, len: usize, spread: f32) -> Result<Buffer> {
        self.random(name, Expect::Close, len, spread)
    }

    /// Poison that the operation must overwrite.
    pub fn output(&mut self, name: &'static str, len: usize) -> Result<Buffer> {
        self.buffer(name, Expect::Close, &vec![POISON; len])
    }
}

impl Guarded {
    fn observe(&self, backend: &mut dyn Backend) -> Result<Observed> {
        let Self { name, expect, start, .. } = *self;
        let mut contents = vec![0u32; self.allocation.len()];
        backend.download(&self.allocation, cast_slice_mut(&mut contents))?;
        let end = contents.len() - GUARD;
        let mut guards = contents[..start].iter().chain(&contents[end..]);
        ensure!(guards.all(|&bits| bits == POISON), "memory next to {name} was overwritten");
        Ok(Observed { name, expect, values: cast_slice(&contents[start..end]).to_vec() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::reference::Reference;

    #[test]
    fn a_write_beside_a_buffer_is_caught() {
        let body = |trial: &mut Trial<'_>| {
            trial.output("output", 3)?;
            trial.backend.zero(&trial.buffers[0].allocation.prefix(1))
        };
        let case = Case { name: String::new(), tolerance: 0.0, body: Box::new(body) };
        let error = Trial::run(&mut Reference::default(), Placement::Aligned, &case).err().unwrap();
        assert_eq!(error.to_string(), "memory next to output was overwritten");
    }
}
