//! Brings each piece to its new holders. A rank gives a piece up only once they all have it, so a
//! transfer that breaks off loses nothing.

use anyhow::Result;
use coord_collective::Collective;
use coord_compute::Backend;
use coord_job::{OrRefuse, Resharding};

use super::gather::Pools;
use super::{Held, SENT_AT_ONCE, Shards, runs};
use crate::source::Reader;

impl Shards {
    /// Every rank calls it.
    pub fn reshard(
        &mut self,
        backend: &mut dyn Backend,
        collective: &mut dyn Collective,
        Resharding { ownership, senders, .. }: &Resharding,
        reader: &mut Reader<'_>,
    ) -> Result<()> {
        self.pools = None;
        let rank = collective.rank();
        let wanted = ownership.held_by(rank);
        let is_sender = |piece: usize| senders[piece] == Some(rank as u32);
        // A piece that nobody sends is with its holders already, or they can read it.
        for piece in (0..senders.len()).filter(|&it| senders[it].is_none() && !wanted.contains(it))
        {
            self.held[piece] = None;
        }
        for piece in wanted.iter().filter(|&piece| senders[piece].is_none()) {
            self.load(backend, reader, piece)?;
        }
        let largest = self.plan.pieces.iter().map(|it| it.piece.lens[0]).fold(1, usize::max);
        let scratch = backend.allocate(largest.min(SENT_AT_ONCE))?;
        for (piece, root) in senders.iter().enumerate().filter_map(|(at, it)| Some((at, (*it)?))) {
            if is_sender(piece) {
                self.load(backend, reader, piece)?;
            }
            let is_lacking = wanted.contains(piece) && self.held[piece].is_none();
            let arriving = is_lacking.then(|| self.allocate(backend, piece)).transpose()?;
            let own = arriving.as_ref().or(self.held[piece].as_ref().filter(|_| is_sender(piece)));
            let buffers = own.map(Held::buffers);
            for (index, &len) in self.plan.pieces[piece].piece.lens.iter().enumerate() {
                for (start, spare) in runs(len, &scratch) {
                    let own =
                        buffers.as_ref().map(|it| it[index].slice(start..start + spare.len()));
                    collective.broadcast(&own.unwrap_or(spare), root as usize)?;
                }
            }
            if is_lacking {
                self.held[piece] = arriving;
            }
            collective.barrier()?;
            self.held[piece].take_if(|_| !wanted.contains(piece));
        }
        drop(scratch);
        self.pools = Some(Pools::allocate(backend, &self.plan, ownership.clone(), rank)?);
        Ok(())
    }

    /// Unless it has the piece.
    fn load(
        &mut self,
        backend: &mut dyn Backend,
        reader: &mut Reader<'_>,
        piece: usize,
    ) -> Result<()> {
        if self.held[piece].is_none() {
            let held = self.allocate(backend, piece)?;
            let which = (Some(piece), &self.plan.pieces[piece].piece);
            reader.load(backend, which, &held.buffers()).or_refuse()?;
            self.held[piece] = Some(held);
        }
        Ok(())
    }
}
