//! The ranks' agreement on the algorithms that they have timed. All then hold the same list, so
//! whichever writes a checkpoint stores the choices of all.

use anyhow::Result;
use coord_collective::Collective;
use coord_compute::Backend;
use coord_job::Algorithms;

/// Only a card has algorithms to choose between.
pub(crate) fn is_tuned(backend: &dyn Backend) -> bool {
    backend.memory_bytes().is_some()
}

/// Gives every rank those of rank `root`.
pub(crate) fn broadcast(
    collective: &mut dyn Collective,
    own: &Algorithms,
    root: usize,
) -> Result<Algorithms> {
    let mut words = if collective.rank() == root { own.to_words() } else { Vec::new() };
    let mut len = [words.len() as u64];
    collective.sum_counters(&mut len)?;
    words.resize(len[0] as usize, 0);
    collective.sum_counters(&mut words)?;
    Ok(Algorithms::from_words(&words))
}

/// Adds what each rank has `timed` to what all know. Where two have timed the same product, the
/// lower rank's choice stands. It takes a round for each kind of card and size of micro-batch.
pub(crate) fn agree(
    collective: &mut dyn Collective,
    known: &mut Algorithms,
    mut timed: Algorithms,
) -> Result<()> {
    loop {
        timed = timed.beyond(known);
        let has_more = collective.all_gather(&[u64::from(!timed.is_empty())])?;
        let Some(first) = has_more.iter().position(|&it| it > 0) else { return Ok(()) };
        known.extend(&broadcast(collective, &timed, first)?);
    }
}
