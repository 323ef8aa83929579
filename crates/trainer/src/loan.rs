//! State in host memory, which a checkpoint's writer reads where it lies. Weights and moments stay
//! as they are until the end of the next step, and only what is unwritten by then is copied aside.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, bail};
use coord_checkpoint::Values;
use coord_compute::Buffer;

/// Elements that are read at a time. Training never waits for more than their copy.
const PIECE: usize = 1 << 16;

enum Piece {
    Lent {
        buffer: Buffer,
        was_read: bool,
    },
    Copied(Vec<f32>),
    /// With the reason.
    Gone(&'static str),
}

const WRITTEN: Piece = Piece::Gone("it has been written already");

/// One tensor, as it was when the loan began.
pub(crate) struct Loan(Vec<Mutex<Piece>>);

impl Loan {
    pub fn new(tensor: &Buffer) -> Self {
        let piece = |start: usize| {
            let buffer = tensor.slice(start..tensor.len().min(start + PIECE));
            Mutex::new(Piece::Lent { buffer, was_read: false })
        };
        Self((0..tensor.len()).step_by(PIECE).map(piece).collect())
    }

    /// After this, the tensor may change.
    pub fn recall(&self) {
        for mut piece in self.pieces() {
            *piece = match &*piece {
                Piece::Lent { was_read: true, .. } => WRITTEN,
                Piece::Lent { buffer, .. } => copy_of(buffer).map_or(
                    Piece::Gone("the host had too little memory for a copy"),
                    Piece::Copied,
                ),
                Piece::Copied(_) | Piece::Gone(_) => continue,
            };
        }
    }

    fn pieces(&self) -> impl Iterator<Item = MutexGuard<'_, Piece>> {
        self.0.iter().map(|piece| piece.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

fn copy_of(buffer: &Buffer) -> Result<Vec<f32>> {
    let mut copy = Vec::new();
    copy.try_reserve_exact(buffer.len())?;
    copy.extend_from_slice(&buffer.host_read()?);
    Ok(copy)
}

impl Values for Loan {
    fn each_run(&self, take: &mut dyn FnMut(&[f32]) -> Result<()>) -> Result<()> {
        let mut run = Vec::new();
        for mut piece in self.pieces() {
            run.clear();
            match &mut *piece {
                Piece::Lent { buffer, was_read } => {
                    run.extend_from_slice(&buffer.host_read()?);
                    *was_read = true;
                }
                Piece::Copied(values) => {
                    run = std::mem::take(values);
                    *piece = WRITTEN;
                }
                Piece::Gone(reason) => bail!("training has moved on from this state, and {reason}"),
            }
            // A slow disk must not hold up a recall.
            drop(piece);
            take(&run)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use coord_compute::HostStorage;

    use super::*;

    #[test]
    fn a_recall_in_the_middle_of_a_write_copies_only_the_rest_until_it_is_written() {
        let expected: Vec<f32> = (0..2 * PIECE + 5).map(|index| index as f32).collect();
        let tensor = HostStorage::allocate(expected.len()).unwrap();
        tensor.host_write().unwrap().copy_from_slice(&expected);
        let (loan, mut written, mut copies) = (Loan::new(&tensor), Vec::new(), Vec::new());
        loan.each_run(&mut |run| {
            written.extend_from_slice(run);
            loan.recall();
            tensor.host_write()?.fill(-1.0f32);
            copies.push(loan.pieces().filter(|piece| matches!(**piece, Piece::Copied(_))).count());
            Ok(())
        })
        .unwrap();
        assert!(written == expected);
        assert_eq!(copies, [2, 1, 0]);
        let again = loan.each_run(&mut |_| Ok(())).unwrap_err();
        assert!(again.to_string().contains("written already"), "{again}");
    }
}
