//! Carries out a [`Schedule`]: gathers weights ahead of need, and reduces gradients behind the
//! backward pass.

use std::time::Duration;

use anyhow::{Context, Result};
use coord_collective::{Collective, Exchange, Mark};
use coord_compute::ops::{CopyValues, Store};
use coord_compute::{Backend, Buffer, Element};
use coord_job::{Ownership, Precision, ZeroStage};
use coord_model::{Parameter, Parameters, Weights};

use super::schedule::{Residency, Schedule};
use super::{Held, ShardPlan, Shards};

/// A rank's buffers for one ownership of the pieces.
pub(super) struct Pools {
    pub ownership: Ownership,
    weights: Buffer,
    pub grads: Buffer,
    /// All that a step's gradients are summed in. At stage 1 it is `grads`.
    pub sums: Buffer,
    /// The part of `sums` for each piece that this rank holds.
    piece_sums: Vec<Option<Buffer>>,
    /// At stage 1, whether `weights` are those of the present state.
    pub is_gathered: bool,
    /// Where each parameter's values and gradients now start in the pools.
    starts: Vec<[usize; 2]>,
    /// For each residency of weights and of gradients whose exchange has started in this pass.
    marks: [Vec<Mark>; 2],
}

impl Pools {
    pub fn allocate(
        backend: &mut dyn Backend,
        plan: &ShardPlan,
        ownership: Ownership,
        rank: usize,
    ) -> Result<Self> {
        let [weights_len, grads_len] = plan.pool_lens();
        let places = |of: &[Residency]| Vec::from_iter(of.iter().map(|it| it.place.clone()));
        let of_weights = plan.schedules.each_ref().map(|it| places(&it.weights)).concat();
        let weights =
            backend.allocate_matrices(backend.compute_type(), weights_len, &of_weights)?;
        let of_grads = places(&plan.schedules[1].grads);
        let grads = backend.allocate_matrices(Element::Word, grads_len, &of_grads)?;
        let held = ownership.held_by(rank);
        let len: usize = held.iter().map(|piece| plan.pieces[piece].piece.lens[0]).sum();
        let is_apart = plan.stage == ZeroStage::Full;
        let sums = if is_apart { backend.allocate(len.max(1))? } else { grads.clone() };
        let mut piece_sums = vec![None; plan.pieces.len()];
        let mut starts = Vec::new();
        let mut end = 0;
        for parameter in plan.model.parameters() {
            let in_layout = plan.model.range(parameter).start;
            starts.push([in_layout; 2]);
            for piece in plan.pieces_of[parameter.index()].clone().filter(|&it| held.contains(it)) {
                let rows = &plan.pieces[piece];
                let start = if is_apart { end } else { in_layout + rows.range.start };
                piece_sums[piece] = Some(sums.slice(start..start + rows.range.len()));
                end += rows.piece.lens[0];
            }
        }
        let marks = Default::default();
        Ok(Self { ownership, weights, grads, sums, piece_sums, is_gathered: false, starts, marks })
    }

    pub fn sums_of(&self, piece: usize) -> &Buffer {
        self.piece_sums[piece].as_ref().expect("a rank holds what its ownership says")
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Pass {
    Inference,
    Training { wire: Precision, is_last: bool },
}

/// The parameters of one micro-batch's pass. Every rank makes the same passes.
pub(crate) struct Gathering<'a> {
    plan: &'a ShardPlan,
    schedule: &'a Schedule,
    held: &'a [Option<Held>],
    pools: &'a mut Pools,
    replicated: &'a Weights,
    collective: &'a mut dyn Collective,
    /// Stage 1 gathers once after an update, and reduces once before the next.
    gathers: bool,
    reduces: Option<Precision>,
    visit: usize,
    /// How many residencies of weights have come into use, and how many of gradients.
    in_use: [usize; 2],
    /// Residencies of gradients whose sums have been added to the pieces'.
    retired: usize,
    waited: Duration,
}

impl<'a> Gathering<'a> {
    pub fn new(
        Shards { plan, held, pools, .. }: &'a mut Shards,
        replicated: &'a Weights,
        collective: &'a mut dyn Collective,
        pass: Pass,
    ) -> Result<Self> {
        let pools = pools.as_mut().context("this rank must join the others first")?;
        pools.marks.iter_mut().for_each(Vec::clear);
        let is_full = plan.stage == ZeroStage::Full;
        let (schedule, reduces) = match pass {
            Pass::Inference => (&plan.schedules[0], None),
            Pass::Training { wire, is_last } => {
                (&plan.schedules[1], (is_full || is_last).then_some(wire))
            }
        };
        Ok(Self {
            gathers: is_full || !pools.is_gathered,
            plan,
            schedule,
            held,
            pools,
            replicated,
            collective,
            reduces,
            visit: 0,
            in_use: [0; 2],
            retired: 0,
            waited: Duration::ZERO,
        })
    }

    /// Follows the last visit. Returns how long the device has stood still for the other ranks.
    pub fn finish(mut self, backend: &mut dyn Backend) -> Result<Duration> {
        self.pools.is_gathered = true;
        if self.plan.stage == ZeroStage::Full {
            self.retire(backend, self.schedule.grads.len())?;
        }
        Ok(self.waited)
    }

    /// Its pieces, each with its place in `pool`.
    fn pieces(
        &self,
        of: &Residency,
        pool: &Buffer,
    ) -> impl Iterator<Item = (usize, Buffer)> + use<'a> {
        let (plan, whole) = (self.plan, pool.slice(of.place.clone()));
        let pieces = plan.pieces_of[of.parameter.index()].clone();
        pieces.map(move |piece| (piece, whole.slice(plan.pieces[piece].range.clone())))
    }

    fn gather(&mut self, backend: &mut dyn Backend, weights: &Residency) -> Result<()> {
        let is_everywhere = self.pools.ownership.copies == self.collective.world_size();
        for (piece, to) in self.pieces(weights, &self.pools.weights) {
            let root = self.pools.ownership.owner(piece);
            let is_source = is_everywhere || root == self.collective.rank();
            if let Some(held) = self.held[piece].as_ref().filter(|_| is_source) {
                let from = &held.values.prefix(to.len());
                match to.element() {
                    Element::Word => backend.copy_values(CopyValues {
                        from,
                        to: &to,
                        store: Store::Overwrite,
                    })?,
                    _ => backend.narrow(from, &to)?,
                }
            }
            if !is_everywhere {
                self.collective.start(Exchange::Broadcast { root }, &to)?;
            }
        }
        self.pools.marks[0].push(self.collective.mark()?);
        Ok(())
    }

    /// Two holders must get the same bits, which only an all-reduce gives them.
    fn reduce(&mut self, grads: &Residency, wire: Precision) -> Result<()> {
        for (piece, values) in self.pieces(grads, &self.pools.grads) {
            let exchange = match *self.pools.ownership.holders(piece) {
                [root] => Exchange::Reduce { wire, root: root as usize },
                _ => Exchange::AllReduce(wire),
            };
            self.collective.start(exchange, &values)?;
        }
        self.pools.marks[1].push(self.collective.mark()?);
        Ok(())
    }

    /// Frees the places of the first `count` residencies of gradients.
    fn retire(&mut self, backend: &mut dyn Backend, count: usize) -> Result<()> {
        while self.retired < count {
            self.waited += self.collective.wait_for(self.pools.marks[1][self.retired])?;
            for (piece, from) in self.pieces(&self.schedule.grads[self.retired], &self.pools.grads)
            {
                if let Some(to) = &self.pools.piece_sums[piece] {
                    backend.copy_values(CopyValues { from: &from, to, store: Store::Add })?;
                }
            }
            self.retired += 1;
        }
        Ok(())
    }

    fn in_pool(&self, parameter: Parameter, pool: usize) -> Buffer {
        let start = self.pools.starts[parameter.index()][pool];
        let len = self.plan.model.range(parameter).len();
        [&self.pools.weights, &self.pools.grads][pool].slice(start..start + len)
    }
}

impl Parameters for Gathering<'_> {
    fn value(&self, parameter: Parameter) -> Buffer {
        let own = self.plan.replicated_as[parameter.index()];
        own.map_or_else(|| self.in_pool(parameter, 0), |own| self.replicated.value(own))
    }

    fn master(&self, parameter: Parameter) -> Buffer {
        let own = self.plan.replicated_as[parameter.index()];
        self.replicated.master(own.expect("no node reads a sharded matrix in f32"))
    }

    fn grad(&self, parameter: Parameter) -> Buffer {
        let own = self.plan.replicated_as[parameter.index()];
        own.map_or_else(|| self.in_pool(parameter, 1), |own| self.replicated.grad(own))
    }

    fn totals(&self) -> Buffer {
        self.replicated.totals()
    }

    fn enter(&mut self, backend: &mut dyn Backend) -> Result<bool> {
        let (Schedule { weights, grads, .. }, visit) = (self.schedule, self.visit);
        if !self.gathers {
            return Ok(false);
        }
        let before = self.in_use;
        while let Some(next) =
            weights.get(self.pools.marks[0].len()).filter(|it| it.free_at <= visit)
        {
            self.gather(backend, next)?;
        }
        while let Some(next) = weights.get(self.in_use[0]).filter(|it| it.first == visit) {
            self.waited += self.collective.wait_for(self.pools.marks[0][self.in_use[0]])?;
            self.pools.starts[next.parameter.index()][0] = next.place.start;
            self.in_use[0] += 1;
        }
        while let Some(next) = grads.get(self.in_use[1]).filter(|it| it.first == visit)
            && self.plan.stage == ZeroStage::Full
        {
            self.retire(backend, next.follows)?;
            backend.zero(&self.pools.grads.slice(next.place.clone()))?;
            self.pools.starts[next.parameter.index()][1] = next.place.start;
            self.in_use[1] += 1;
        }
        Ok(self.in_use != before)
    }

    fn leave(&mut self) -> Result<()> {
        let (Schedule { grads, .. }, visit) = (self.schedule, self.visit);
        while let Some(wire) = self.reduces
            && let Some(next) = grads.get(self.pools.marks[1].len()).filter(|it| it.last == visit)
        {
            self.reduce(next, wire)?;
        }
        self.visit += 1;
        Ok(())
    }
}
