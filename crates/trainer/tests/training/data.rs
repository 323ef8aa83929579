use coord_collective::Solo;
use coord_job::Job;
use coord_job::RecordId;
use coord_trainer::{BadRecord, Requests};

use crate::rig::{Blocks, alone, job, steps, train};

#[test]
fn blocks_are_requested_ahead_once_and_all_received() {
    let job = Job { steps: 600, ..job(&[600], 1) };
    let blocks = Blocks::new(&job);
    let traffic = blocks.traffic.clone();
    let mut trainer = alone(blocks.feed(&job));
    let mut steps_ahead = 0;
    for _ in 0..600 {
        steps(&mut trainer, 1);
        steps_ahead += traffic.lock().unwrap().outstanding.len();
    }
    let traffic = traffic.lock().unwrap();
    assert_eq!((traffic.requests, traffic.outstanding.len()), (3, 0));
    assert!(steps_ahead >= 2 * 16, "two blocks were outstanding for {steps_ahead} steps in all");
}

#[test]
fn requests_for_slots_that_were_dealt_away_are_still_received() {
    let job = Job { steps: 30, ..job(&[5; 80], 4) };
    let blocks = Blocks::new(&job);
    let traffic = blocks.traffic.clone();
    let mut ranks = [alone(blocks.feed(&job)), Blocks::new(&job).feed(&job)];
    steps(&mut ranks[0], 1);
    assert!(traffic.lock().unwrap().outstanding.len() > 16);
    train(&mut ranks, 0, 29);
    assert!(traffic.lock().unwrap().outstanding.is_empty());
}

#[test]
fn bad_data_stops_the_step_and_names_the_record() {
    let job = job(&[0, 3], 3);
    let error_with = |change: fn(&mut Blocks)| {
        let mut blocks = Blocks::new(&job);
        change(&mut blocks);
        let mut trainer = alone(blocks.feed(&job));
        let error = trainer.step(Requests::default()).unwrap_err();
        trainer.join(Box::new(Solo), 0).unwrap();
        let again = trainer.step(Requests::default()).unwrap_err();
        assert_eq!(format!("{again:#}"), format!("{error:#}"));
        assert_eq!(trainer.completed_steps(), Some(0));
        error
    };
    let flipped = error_with(|it| it.damage = |bytes| *bytes.last_mut().unwrap() ^= 1);
    assert_eq!(flipped.downcast_ref(), Some(&BadRecord(RecordId { shard: 1, record: 2 })));
    let foreign = error_with(|it| it.make_record = |_| Vec::new());
    assert!(foreign.is::<BadRecord>() && format!("{foreign:#}").contains("lacks input_ids"));
    assert!(error_with(|it| it.damage = Vec::clear).to_string().contains("holds 0 records"));
}
