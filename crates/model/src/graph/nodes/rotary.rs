//! The angles of rotary position embeddings, which all layers of attention share.

use anyhow::Result;
use coord_compute::ops::RotaryTable;

use crate::arena::Matrix;
use crate::graph::{Backward, Constant, Graph, Node, Pass, Planner, RowSet};

/// What [`Graph::rotary_attention`] turns queries and keys by.
#[derive(Clone, Copy)]
pub struct Rotary {
    /// For each token, the cosines and then the sines.
    pub(super) table: Matrix,
}

impl Graph {
    /// Rotary position embeddings (RoPE), for heads of twice as many elements as there are
    /// `frequencies`. Element `i` and the one half a head further on are turned by the angle
    /// `position · frequencies[i]`, and multiplied by `scale`.
    pub fn rotary(&mut self, frequencies: &[f32], scale: f32) -> Rotary {
        self.require(!frequencies.is_empty(), || "rotary is given no frequencies".into());
        let table = self.arena.words(self.capacity.of(RowSet::Tokens), 2 * frequencies.len());
        let frequencies = self.constant(bytemuck::cast_slice(frequencies));
        self.push(Angles { frequencies, scale, table });
        Rotary { table }
    }
}

struct Angles {
    frequencies: Constant,
    scale: f32,
    table: Matrix,
}

impl Node for Angles {
    fn phases(&self) -> [&'static str; 2] {
        ["embedding"; 2]
    }

    fn forward(&self, pass: &mut Pass<'_>) -> Result<()> {
        let positions = &pass.inputs.positions;
        pass.backend.rotary_table(RotaryTable {
            frequencies: &pass.inputs.constant(self.frequencies),
            scale: self.scale,
            positions,
            table: &pass.arena.rows(self.table, positions.len()),
        })
    }

    fn plan_backward(&mut self, _: &mut Planner<'_>) -> Result<()> {
        Ok(())
    }

    fn backward(&self, _: &mut Pass<'_>, _: &mut Backward<'_>) -> Result<()> {
        Ok(())
    }
}
