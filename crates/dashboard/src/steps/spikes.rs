//! Finds the steps at which the loss jumps far out of its usual scatter.

use serde::Serialize;

use super::span::Step;

/// The level and the scatter are means over about so many steps, and nothing is judged before that.
const MEMORY_STEPS: f64 = 20.0;
/// A spike lies above the level by this many mean deviations, and by this share of it.
const DEVIATIONS: f64 = 8.0;
const LEAST_SHARE: f64 = 0.1;
/// High steps that are this close make one spike.
const GAP_STEPS: u64 = 20;
/// One more drops the lowest.
const MAX_SPIKES: usize = 256;

/// Its highest step.
#[derive(Serialize)]
struct Spike {
    step: u64,
    time: f64,
    loss: f64,
    level: f64,
}

#[derive(Default, Serialize)]
#[serde(transparent)]
pub struct Spikes {
    found: Vec<Spike>,
    #[serde(skip)]
    count: f64,
    #[serde(skip)]
    level: f64,
    #[serde(skip)]
    deviation: f64,
    #[serde(skip)]
    last_high_step: u64,
}

impl Spikes {
    pub fn push(&mut self, step: &Step) {
        let Some(loss) = step.loss else { return };
        let margin = f64::max(DEVIATIONS * self.deviation, LEAST_SHARE * self.level.abs());
        let mut rise = loss - self.level;
        if self.count >= MEMORY_STEPS && rise > margin {
            self.note(Spike { step: step.step, time: step.time, loss, level: self.level });
            // One spike must not hide the next, and yet a loss that stays high must become the level.
            rise = margin;
        }
        self.count = (self.count + 1.0).min(MEMORY_STEPS);
        self.level += rise / self.count;
        if self.count > 1.0 {
            self.deviation += (rise.abs() - self.deviation) / self.count;
        }
    }

    fn note(&mut self, spike: Spike) {
        let goes_on =
            spike.step - std::mem::replace(&mut self.last_high_step, spike.step) <= GAP_STEPS;
        match self.found.last_mut().filter(|_| goes_on) {
            Some(open) if spike.loss > open.loss => *open = Spike { level: open.level, ..spike },
            Some(_) => {}
            None => {
                if self.found.len() == MAX_SPIKES {
                    let height = |index: &usize| self.found[*index].loss - self.found[*index].level;
                    let lowest = (0..MAX_SPIKES).min_by(|a, b| height(a).total_cmp(&height(b)));
                    self.found.remove(lowest.expect("there are some"));
                }
                self.found.push(spike);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_is_one_spike_and_scatter_is_none() {
        let mut spikes = Spikes::default();
        for step in 1..=20_000u64 {
            let scatter =
                (step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40) as f64 / f64::from(1 << 24);
            let jump = match step {
                5_000 => 4.0,
                9_000..=9_030 => {
                    9.0 - (step as f64 - 9_003.0).abs() / 4.0 + f64::from(step == 9_003)
                }
                _ => 0.0,
            };
            let loss = 2.0 + 8.0 / (1.0 + step as f64 / 50.0) + scatter + jump;
            spikes.push(&Step { step, loss: Some(loss), ..Step::default() });
        }
        assert_eq!(Vec::from_iter(spikes.found.iter().map(|it| it.step)), [5_000, 9_003]);
    }
}
