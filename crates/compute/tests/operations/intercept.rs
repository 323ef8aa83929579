//! A backend that hands each operation to a hook, which may watch it or get it wrong.

use anyhow::Result;
use coord_compute::ops::Op;
use coord_compute::{Backend, Buffer, Checked, Limits};

pub type Hook = fn(Op<'_>, &mut dyn Backend) -> Result<()>;

pub struct Intercepted<B>(pub B, pub Hook);

impl<B: Backend> Backend for Intercepted<B> {
    fn description(&self) -> String {
        self.0.description()
    }

    fn memory_bytes(&self) -> Option<u64> {
        self.0.memory_bytes()
    }

    fn scratch_bytes(&self, limits: &Limits) -> u64 {
        self.0.scratch_bytes(limits)
    }

    fn reserve(&mut self, limits: &Limits) -> Result<()> {
        self.0.reserve(limits)
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        self.0.allocate(len)
    }

    fn upload(&mut self, from: &[u8], to: &Buffer) -> Result<()> {
        self.0.upload(from, to)
    }

    fn download(&mut self, from: &Buffer, to: &mut [u8]) -> Result<()> {
        self.0.download(from, to)
    }

    fn execute(&mut self, op: Checked<'_>) -> Result<()> {
        self.1(op.op(), &mut self.0)
    }
}
