//! Refuses a model whose state no rank could hold, before a corpus is read or weights are sent.
//! Each rank checks the rest, and so does a CPU rank on another host.

use anyhow::Result;
use coord_config::Ranks;
use coord_job::{Algorithm, Precision};
use coord_model::Layout;
use coord_trainer::memory::{Footprint, usable_on_card};

/// The least memory that any rank has.
pub struct RankMemory {
    device: String,
    usable_bytes: u64,
    is_host: bool,
}

impl RankMemory {
    /// `None` if it is not known here.
    pub fn of(ranks: &Ranks, are_local: bool) -> Option<Self> {
        if let Some(gpu) = ranks.gpus.iter().min_by_key(|gpu| gpu.memory_bytes) {
            let usable_bytes = usable_on_card(gpu.memory_bytes);
            return Some(Self { device: gpu.name.clone(), usable_bytes, is_host: false });
        }
        let bytes = coord_os::memory::limit().filter(|_| are_local)?;
        let device = match ranks.count {
            1 => "this machine".into(),
            count => format!("each of this machine's {count} ranks"),
        };
        Some(Self { device, usable_bytes: bytes / ranks.count as u64, is_host: true })
    }

    pub fn check(&self, layout: &Layout, optimizer: Algorithm, precision: Precision) -> Result<()> {
        let stored = if self.is_host { Precision::F32 } else { precision };
        Footprint::of_state(layout, optimizer, stored, self.is_host)
            .check_state(&self.device, self.usable_bytes)
    }
}
