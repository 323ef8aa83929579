//! The algorithms that a job has chosen travel with its state.

use std::any::Any;

use anyhow::Result;
use coord_collective::Solo;
use coord_compute::reference::Reference;
use coord_compute::{Backend, Checked, LayerShape, Limits};
use coord_job::{Algorithms, Choice};
use coord_trainer::Trainer;

use crate::rig::{Blocks, alone, job};
use crate::threads::on_each;

/// It has one product, for which it finds its own candidate the fastest.
struct Card {
    fastest: u64,
    taken: Option<u64>,
}

impl Backend for Card {
    fn description(&self) -> String {
        "a card".into()
    }

    fn memory_bytes(&self) -> Option<u64> {
        Some(1 << 30)
    }

    fn scratch_bytes(&self, _: &Limits) -> u64 {
        0
    }

    fn reserve(&mut self, _: &Limits) -> Result<()> {
        Ok(())
    }

    fn tune(&mut self, _: &[LayerShape], known: &Algorithms) -> Result<Algorithms> {
        let mut timed = Algorithms::default();
        timed.add(Choice { product: 1, rows: 64, candidate: self.fastest });
        Ok(timed.beyond(known))
    }

    fn use_algorithms(&mut self, algorithms: &Algorithms) {
        self.taken = algorithms.find(1, 64).map(|choice| choice.candidate);
    }

    fn execute(&mut self, op: Checked<'_>) -> Result<()> {
        Reference::default().execute(op)
    }
}

fn taken(trainer: &Trainer) -> Option<u64> {
    (trainer.backend() as &dyn Any).downcast_ref::<Card>().unwrap().taken
}

#[test]
fn a_rank_that_has_got_the_state_has_the_jobs_algorithms_wherever_its_join_broke_off() {
    let job = job(&[50], 4);
    let on_card = |fastest| Blocks::new(&job).feed_on(&job, Card { fastest, taken: None }).unwrap();
    let mut broken_with_state = 0;
    // A join takes fewer sums than these.
    for sums in 0..32 {
        let mut ranks = [alone(on_card(1)), on_card(2)];
        let joined = on_each(&mut ranks, |trainer, mut collective| {
            collective.sums = sums;
            trainer.join(Box::new(collective), 0).is_ok()
        });
        let [_, newcomer] = &mut ranks;
        if newcomer.completed_steps().is_some() {
            newcomer.join(Box::new(Solo), 0).unwrap();
            assert_eq!(taken(newcomer), Some(1), "after {sums} sums");
            broken_with_state += usize::from(!joined[1]);
        }
        if joined[1] {
            return assert!(broken_with_state > 0);
        }
    }
    panic!("no join succeeded");
}
