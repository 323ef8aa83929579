//! Zeroing, rounding and copying whole buffers.

use anyhow::bail;
use bytemuck::{cast_slice, cast_slice_mut};

use super::*;
use crate::case::EDGE_LENGTHS;
use crate::case::formats::rounded;

/// The buffer may hold any element.
#[derive(Clone, Copy)]
pub struct Zero<'a>(pub &'a Buffer);

impl Operation for Zero<'_> {
    fn check(&self, _: Element) -> Result<()> {
        Ok(())
    }

    fn reference(self) -> Result<()> {
        self.0.host_write::<f32>()?.fill(0.0);
        Ok(())
    }
}

/// Rounds `f32` values to the nearest of a 16-bit compute type, ties to even.
#[derive(Clone, Copy)]
pub struct Narrow<'a> {
    pub from: &'a Buffer,
    pub to: &'a Buffer,
}

impl Operation for Narrow<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let len = self.from.len();
        ensure!(self.to.len() == len, "cannot round {len} elements into {}", self.to.len());
        Ok(())
    }

    fn reference(self) -> Result<()> {
        bail!("the scalar reference computes in f32 only")
    }
}

/// Copies or adds `f32` values.
#[derive(Clone, Copy)]
pub struct CopyValues<'a> {
    pub from: &'a Buffer,
    pub to: &'a Buffer,
    pub store: Store,
}

impl Operation for CopyValues<'_> {
    fn check(&self, _: Element) -> Result<()> {
        let len = self.from.len();
        ensure!(self.to.len() == len, "cannot copy {len} elements into {}", self.to.len());
        Ok(())
    }

    fn reference(self) -> Result<()> {
        for (to, from) in
            self.to.host_write::<f32>()?.iter_mut().zip(&*self.from.host_read::<f32>()?)
        {
            *to = if self.store == Store::Add { *to + from } else { *from };
        }
        Ok(())
    }
}

pub(super) fn cases(depth: Depth, precision: Precision) -> Vec<Case> {
    match depth {
        Depth::Quick if precision == Precision::F32 => vec![memory(7), copy(7)],
        Depth::Quick => vec![memory(7), narrow(7), copy(7)],
        Depth::Full => EDGE_LENGTHS.into_iter().flat_map(|len| [memory(len), copy(len)]).collect(),
        Depth::Production => vec![memory(5_000_011), narrow(5_000_011), copy(5_000_011)],
    }
}

fn memory(len: usize) -> Case {
    case(format!("memory len={len}"), move |trial| {
        let fresh = trial.backend.allocate(len)?;
        let mut values = vec![1.0f32; len];
        trial.backend.download(&fresh, cast_slice_mut(&mut values))?;
        trial.buffer("allocated", Expect::Exact, &values)?;
        let zeroed = trial.f32_output("zeroed", len)?;
        trial.backend.zero(&zeroed)?;
        let zeroed = trial.output("zeroed activations", Expect::Exact, len)?;
        trial.backend.zero(&zeroed)?;
        let uploaded = trial.f32_output("uploaded", len)?;
        let sent = trial.values(len, 1.0);
        trial.backend.upload(cast_slice(&sent), &uploaded)?;
        trial.backend.download(&uploaded, cast_slice_mut(&mut values))?;
        trial.buffer("downloaded", Expect::Exact, &values).map(drop)
    })
}

fn copy(len: usize) -> Case {
    case(format!("memory copy len={len}"), move |trial| {
        let values = trial.values(len, 1.0);
        let from = &trial.buffer("from", Expect::Exact, &values)?;
        for (name, store) in [("copied", Store::Overwrite), ("added", Store::Add)] {
            let values = trial.values(len, 3.0);
            let to = &trial.buffer(name, Expect::Exact, &values)?;
            trial.backend.copy_values(CopyValues { from, to, store })?;
        }
        Ok(())
    })
}

fn narrow(len: usize) -> Case {
    case(format!("narrow len={len}"), move |trial| {
        // Ties of each format that round down and up, then what `f16` overflows and underflows on.
        let ties = [1.0 / 256.0, 3.0 / 256.0, 1.0 / 2048.0, 3.0 / 2048.0].map(|step| 1.0 + step);
        let values = [&ties[..], &[-7e4, 3e-6, 1e-9], &trial.values(len, 4.0)].concat();
        let from = trial.buffer("from", Expect::Exact, &values)?;
        let to = trial.output("to", Expect::Exact, values.len())?;
        match to.element() {
            Element::Word => {
                trial.backend.upload(cast_slice(&rounded(trial.precision, &values)), &to)
            }
            _ => trial.backend.narrow(&from, &to),
        }
    })
}
