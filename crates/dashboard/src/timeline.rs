//! A job's events in bounded memory. Each kind is thinned by itself, so a thousand checkpoints do
//! not crowd out one failure.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::log_reader::Summary;

const MAX_MARKS_OF_A_KIND: usize = 256;
/// Thinning goes by step, and a job that keeps failing has all its events at one.
const NEWEST_KEPT_WHOLE: usize = 32;
/// Kinds are kept as text, since a newer release may have more.
const MAX_KINDS: usize = 64;
const MAX_KIND_BYTES: usize = 64;
const MAX_REASON_BYTES: usize = 600;

/// A line of `events.jsonl`, or the last of `count` that lie close together.
#[derive(Deserialize, Serialize)]
pub struct Mark {
    event: String,
    pub step: u64,
    pub time: f64,
    reason: String,
    #[serde(skip_deserializing)]
    count: u64,
    /// The further ranks that joined together with one that is counted.
    #[serde(skip)]
    fellows: u64,
}

impl Mark {
    fn absorb(&mut self, next: Self) {
        *self =
            Self { count: self.count + next.count, fellows: self.fellows + next.fellows, ..next };
    }

    /// Such as `generation 2`, for a rank that joins one.
    fn generation(&self) -> Option<&str> {
        self.reason.split_once(": ").filter(|_| self.event == "join").map(|(start, _)| start)
    }
}

#[derive(Default, Serialize)]
pub struct Timeline {
    #[serde(flatten)]
    marks: BTreeMap<String, Vec<Mark>>,
    #[serde(skip)]
    pub began_at: Option<f64>,
}

impl Summary for Timeline {
    type Line = Mark;

    fn push(&mut self, mut mark: Mark, _: u64) -> bool {
        let fits = self.marks.len() < MAX_KINDS || self.marks.contains_key(&mark.event);
        if !fits || mark.event.len() > MAX_KIND_BYTES {
            return false;
        }
        if mark.reason.len() > MAX_REASON_BYTES {
            mark.reason =
                format!("{}…", &mark.reason[..mark.reason.floor_char_boundary(MAX_REASON_BYTES)]);
        }
        mark.count = 1;
        self.began_at.get_or_insert(mark.time);
        let marks = self.marks.entry(mark.event.clone()).or_default();
        let generation = mark.generation();
        match marks.last_mut().zip(generation).filter(|(last, _)| last.generation() == generation) {
            Some((last, generation)) => {
                last.fellows += 1;
                last.reason = format!("{generation}: {} ranks work together", last.fellows + 1);
            }
            None => marks.push(mark),
        }
        if marks.len() > MAX_MARKS_OF_A_KIND {
            let newest = marks.split_off(marks.len() - NEWEST_KEPT_WHOLE);
            thin(marks);
            marks.extend(newest);
        }
        true
    }
}

impl Timeline {
    pub fn newest(&self, kind: &str) -> Option<&Mark> {
        self.marks.get(kind)?.last()
    }

    pub fn times(&self, kind: &str) -> impl Iterator<Item = f64> {
        self.marks.get(kind).into_iter().flatten().map(|mark| mark.time)
    }

    pub fn counts(&self) -> impl Iterator<Item = (&str, u64)> {
        self.marks.iter().map(|(kind, marks)| {
            (kind.as_str(), marks.iter().map(|it| it.count + it.fellows).sum())
        })
    }
}

/// Leaves one mark for each of a number of equal stretches of the run, in the order of time.
fn thin(marks: &mut Vec<Mark>) {
    let furthest = marks.iter().map(|mark| mark.step).max().unwrap_or(0);
    let width = (furthest / (MAX_MARKS_OF_A_KIND as u64 * 3 / 4) + 1).next_power_of_two();
    let mut stretches = BTreeMap::<u64, Mark>::new();
    for mark in marks.drain(..) {
        match stretches.get_mut(&(mark.step / width)) {
            Some(earlier) => earlier.absorb(mark),
            None => _ = stretches.insert(mark.step / width, mark),
        }
    }
    marks.extend(stretches.into_values());
    marks.sort_by(|first, second| first.time.total_cmp(&second.time));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_checkpoints_stay_spread_out_and_leave_a_failure_alone() {
        let mark = |event: &str, step| Mark {
            event: event.into(),
            step,
            time: step as f64,
            reason: "中".repeat(250),
            count: 0,
            fellows: 0,
        };
        let mut timeline = Timeline::default();
        timeline.push(mark("loss", 3), 0);
        (1..=10_000).for_each(|n| assert!(timeline.push(mark("checkpoint", n * 100), 0)));
        assert_eq!(timeline.counts().collect::<Vec<_>>(), [("checkpoint", 10_000), ("loss", 1)]);
        let marks = &timeline.marks["checkpoint"];
        assert!(marks.len() <= MAX_MARKS_OF_A_KIND && marks[0].step < 20_000);
        assert!(marks.windows(2).all(|pair| pair[1].step - pair[0].step < 20_000));
        assert_eq!(timeline.newest("checkpoint").unwrap().step, 1_000_000);
        assert_eq!(timeline.newest("loss").unwrap().reason, "中".repeat(200) + "…");
    }
}
