use std::iter::repeat_n;

use super::*;

/// Losses that the real program wrote. A line has a name, the batch size and a loss for each step.
const CURVES: &str = include_str!("../../tests/fixtures/losses.txt");

/// A loss that is not a number is a skipped step. Returns the changes with their steps.
fn follow(batch: u32, losses: impl IntoIterator<Item = f64>) -> (Detector, Vec<(u64, Change)>) {
    let mut detector = Detector::new(batch);
    let push = |(step, loss): (u64, f64)| {
        Some((step, detector.push(step, loss.is_finite().then_some(loss), !loss.is_finite())?))
    };
    let changes = (1..).zip(losses).filter_map(push).collect();
    (detector, changes)
}

fn curve(name: &str) -> (u32, Vec<f64>) {
    let mut words = CURVES.lines().find_map(|it| it.strip_prefix(name)).unwrap().split_whitespace();
    (words.next().unwrap().parse().unwrap(), words.map(|loss| loss.parse().unwrap()).collect())
}

fn stretches(parts: &[(f64, usize)]) -> Vec<f64> {
    parts.iter().flat_map(|&(loss, steps)| repeat_n(loss, steps)).collect()
}

#[test]
fn real_sound_jobs_raise_nothing_and_could_end_at_any_step() {
    for name in [
        "batch-of-one",
        "batch-of-two-at-a-high-rate",
        "many-languages-one-at-a-time",
        "down-to-zero",
        "fine-tuning-on-the-same-text",
        "fine-tuning-on-other-text",
        "fine-tuning-with-a-batch-of-one",
    ] {
        let (batch, losses) = curve(name);
        let mut detector = Detector::new(batch);
        for (step, &loss) in (1..).zip(&losses) {
            let change = detector.push(step, Some(loss), false);
            assert_eq!((change, detector.verdict()), (None, None), "{name}, step {step}");
        }
        assert!(detector.sound_steps().last + 25 > losses.len() as u64, "{name}");
    }
}

#[test]
fn real_jobs_that_blew_up_or_collapsed_raise_one_event_and_fail() {
    for name in ["rate-10", "partly-back-at-the-end", "collapse", "fine-tuning-that-forgets-all"] {
        let (batch, losses) = curve(name);
        let (detector, changes) = follow(batch, losses.iter().copied());
        assert!(matches!(changes[..], [(_, Change::Diverged(_))]), "{name}: {changes:?}");
        assert!(matches!(detector.verdict(), Some(Divergence::Loss { .. })), "{name}");
        let sound = detector.sound_steps();
        let best = losses.iter().copied().fold(99.0, f64::min);
        assert_eq!(sound.before_divergences, [sound.last]);
        // Half the margin for the smallest of these batches, 7.
        assert!(losses[sound.last as usize] < best + 2.5, "{name}: {sound:?}");
    }
}

#[test]
fn a_real_job_that_comes_back_ends_sound() {
    let (batch, losses) = curve("back-at-the-end");
    let (detector, changes) = follow(batch, losses);
    assert!(matches!(changes[..], [(_, Change::Diverged(_)), (_, Change::Recovered { .. })]));
    assert_eq!((detector.verdict(), detector.sound_steps().last), (None, 299));
}

#[test]
fn the_last_sound_step_stands_still_from_the_first_high_loss_on() {
    for high_steps in 1..40 {
        let (detector, changes) =
            follow(256, stretches(&[(11.0, 9), (2.0, 91), (7.4, high_steps)]));
        // Step 101 shows that the weights after step 100 are bad.
        assert_eq!(detector.sound_steps().last, 99);
        let event = (111, Change::Diverged(Divergence::Loss { level: 2.0, loss: 7.4 }));
        assert_eq!(changes, Vec::from_iter((high_steps > 10).then_some(event)));
    }
}

#[test]
fn a_loss_near_zero_may_grow_a_thousandfold() {
    let (detector, changes) = follow(4096, stretches(&[(6.0, 9), (1e-4, 50), (0.1, 50)]));
    assert_eq!((detector.verdict(), changes), (None, vec![]));
}

#[test]
fn a_slow_climb_does_not_drag_the_level_along() {
    let climb = (0..5000).map(|step| 2.0 + f64::from(step) / 1000.0);
    let (detector, changes) = follow(256, repeat_n(11.0, 9).chain(climb));
    assert_eq!(changes.len(), 1);
    assert!(detector.verdict().is_some() && detector.sound_steps().last < 1000);
}

#[test]
fn a_spike_or_a_skipped_step_counts_only_at_the_end() {
    let nan = f64::NAN;
    for (end, verdict) in [
        (&[(nan, 1), (3.0, 1)][..], None),
        (&[(900.0, 10), (3.0, 1)], None),
        (&[(900.0, 1)], Some(Divergence::Loss { level: 3.0, loss: 182.4 })),
        (&[(nan, 1)], Some(Divergence::Skipped { since: 31 })),
        (&[(nan, 3)], Some(Divergence::Skipped { since: 31 })),
    ] {
        let (detector, changes) = follow(32, [stretches(&[(3.0, 30)]), stretches(end)].concat());
        assert_eq!((detector.verdict(), changes), (verdict, vec![]), "{end:?}");
    }
}

#[test]
fn a_gradient_that_overflows_beside_a_normal_loss_fails_a_job_only_twice_in_a_row() {
    let (mut detector, _) = follow(32, [3.0; 4]);
    detector.push(5, Some(3.0), true);
    assert_eq!(detector.verdict(), None);
    detector.push(6, Some(3.0), true);
    assert_eq!(detector.verdict(), Some(Divergence::Skipped { since: 5 }));
}

#[test]
fn a_job_that_never_had_a_finite_loss_has_no_sound_step() {
    let (detector, changes) = follow(32, [f64::NAN; 15]);
    assert_eq!((changes.len(), detector.sound_steps().last), (1, 0));
}
