//! All that is known of one host.

use coord_job::{Adapter, Gpu};
use serde::Serialize;

use crate::facts::Facts;
use crate::network::{Network, Path, Route};

#[derive(Clone, Debug, Default, Serialize)]
pub struct HostReport {
    /// As in the hosts file.
    pub host: String,
    /// Why it has no facts.
    pub error: Option<String>,
    /// `None` for the machine that the doctor itself runs on.
    pub worker: Option<WorkerFacts>,
    #[serde(flatten)]
    pub facts: Option<Facts>,
    pub network: Option<Network>,
    pub route: Option<Route>,
    /// To the hosts that it dialled.
    pub paths: Vec<Path>,
    /// The hosts that were to dial it, and of whose attempt nothing is known.
    pub unheard_callers: Vec<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct WorkerFacts {
    pub release: String,
    /// What it offers instead of GPUs.
    pub cpu_slots: u32,
    /// The ids of those that it offers, if it is to offer any instead of NVIDIA's cards.
    pub adapters: Option<Vec<String>>,
}

impl WorkerFacts {
    pub fn is_for_cuda(&self) -> bool {
        self.cpu_slots == 0 && self.adapters.is_none()
    }

    /// Those that it offers, on a host with these `facts`.
    pub fn gpus(&self, facts: &Facts) -> Vec<Gpu> {
        let cards = facts.visible_gpus.iter().filter(|_| self.is_for_cuda()).flatten().cloned();
        let named =
            |id: &String| facts.adapters.iter().find(|it| it.id == *id).map(Adapter::as_gpu);
        cards.chain(self.adapters.iter().flatten().filter_map(named)).collect()
    }
}

impl HostReport {
    pub fn new(host: String) -> Self {
        Self { host, ..Self::default() }
    }

    pub fn offer(&mut self, release: String, cpu_slots: u32, adapters: Option<Vec<String>>) {
        self.worker = Some(WorkerFacts { release, cpu_slots, adapters });
    }
}
