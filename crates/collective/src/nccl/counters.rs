//! The sum of counters that ends every wait, and shows that all before it can be trusted.
//!
//! An aborted kernel of NCCL stops waiting but goes on telling its peers that their data has come,
//! so their collectives can end without an error and with wrong numbers. Two more counters reveal
//! it: one counts the ranks that had aborted by then, and the other is a checksum of the rest.

use std::sync::Arc;

use anyhow::{Result, ensure};
use bytemuck::{cast_slice, cast_slice_mut};
use coord_nvidia::{Flag, Mailbox, Memory, Stream};

use super::library::Operation;
use super::session::Session;

pub(super) const COUNTERS_AT_ONCE: usize = 512;
const WITH_CHECKS: usize = COUNTERS_AT_ONCE + 2;

pub(super) struct Counters {
    memory: Memory,
    mailbox: Mailbox,
    /// Must be raised before NCCL is aborted.
    pub(super) aborted: Arc<Flag>,
    world_size: u64,
    /// Tells this sum from what earlier ones have left in NCCL's buffers.
    round: u64,
}

impl Counters {
    pub(super) fn new(stream: &Arc<Stream>, world_size: usize) -> Result<Self> {
        Ok(Self {
            memory: Memory::allocate(stream.device(), 2 * WITH_CHECKS)?,
            mailbox: Mailbox::new(stream.clone(), WITH_CHECKS * size_of::<u64>())?,
            aborted: Arc::new(Flag::new(stream.clone())?),
            world_size: world_size as u64,
            round: 0,
        })
    }

    /// Queues the sum, and its way back to the host.
    pub(super) fn start(&mut self, session: &mut Session, counters: &[u64]) -> Result<()> {
        self.round += 1;
        let mut sent = [0; WITH_CHECKS];
        let len = counters.len();
        sent[..len].copy_from_slice(counters);
        sent[len] = checksum(self.round, counters);
        let span = self.memory.span().slice(0..2 * (len + 2))?;
        let words = 2 * (len + 1);
        self.mailbox.send(cast_slice(&sent[..=len]), span.slice(0..words)?)?;
        self.aborted.send(span.slice(words..words + 2)?)?;
        session.call(Operation::SumCounters, span)?;
        self.mailbox.fetch(&[span])
    }

    pub(super) fn receive(&mut self, counters: &mut [u64]) -> Result<()> {
        let mut received = [0_u64; WITH_CHECKS];
        let len = counters.len();
        cast_slice_mut(&mut received[..len + 2]).copy_from_slice(self.mailbox.receive()?);
        let (sums, checks) = received[..len + 2].split_at(len);
        let is_whole = checks == [checksum(self.round * self.world_size, sums), 0];
        ensure!(is_whole, "another rank aborted NCCL during a collective");
        counters.copy_from_slice(sums);
        Ok(())
    }
}

/// Linear in all its arguments, so that the ranks' checksums add up to that of their sums.
fn checksum(round: u64, counters: &[u64]) -> u64 {
    let mix =
        |sum: u64, &counter: &u64| sum.wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(counter);
    counters.iter().fold(round, mix)
}

#[test]
fn checksums_add_up_only_if_every_rank_gave_this_rounds_counters() {
    let first = checksum(5, &[1, u64::MAX]);
    let second = checksum(5, &[2, 0]);
    let total = first.wrapping_add(second);
    assert_eq!(total, checksum(10, &[3, u64::MAX]));
    assert_ne!(total, checksum(10, &[u64::MAX, 3]));
    assert_ne!(total, checksum(12, &[3, u64::MAX]));
    assert_ne!(checksum(5, &[0, 0]), checksum(10, &[0, 0]));
}
