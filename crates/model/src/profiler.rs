//! Where a step's time goes.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use coord_compute::Backend;

/// Charges every moment since its start to one phase of a step. Until then it does nothing.
#[derive(Default)]
pub struct Profiler {
    last_charge: Option<Instant>,
    spent: BTreeMap<&'static str, Duration>,
}

impl Profiler {
    /// The phases are fixed from here on, so that every rank has the same, whatever it computes.
    pub fn start(phases: impl Iterator<Item = &'static str>) -> Self {
        let spent = phases.map(|phase| (phase, Duration::ZERO)).collect();
        Self { last_charge: Some(Instant::now()), spent }
    }

    pub fn is_running(&self) -> bool {
        self.last_charge.is_some()
    }

    /// Waits for the device, and then does what [`Profiler::charge_now`] does.
    pub fn charge(&mut self, backend: &mut dyn Backend, phase: &str) -> Result<()> {
        if self.is_running() {
            backend.wait()?;
            self.charge_now(phase);
        }
        Ok(())
    }

    /// The time since the last charge went into `phase`.
    pub fn charge_now(&mut self, phase: &str) {
        let Some(last) = &mut self.last_charge else { return };
        let before = std::mem::replace(last, Instant::now());
        *self.spent.get_mut(phase).expect("every phase is named at the start") += *last - before;
    }

    /// The nanoseconds of each phase since the last call.
    pub fn take(&mut self) -> Vec<u64> {
        self.spent.values_mut().map(|spent| std::mem::take(spent).as_nanos() as u64).collect()
    }

    /// From the sums over all ranks of what they took, one call's after another.
    pub fn mean_seconds(&self, sums: &[u64], world_size: usize) -> BTreeMap<String, f64> {
        let mut seconds = BTreeMap::new();
        for (&phase, &sum) in self.spent.keys().cycle().zip(sums).filter(|(_, sum)| **sum > 0) {
            *seconds.entry(phase.to_owned()).or_default() += (sum / world_size as u64) as f64 / 1e9;
        }
        seconds
    }
}
