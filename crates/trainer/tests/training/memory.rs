//! What a rank on the host is charged for, against what it allocates.

use anyhow::Result;
use coord_compute::{Backend, Buffer, Checked, HostStorage, Limits};
use coord_job::{Algorithm, OptimizerSpec, Precision};
use coord_model::Registry;
use coord_optim::Optimizer;
use coord_trainer::Footprint;

use crate::rig::job;

#[derive(Default)]
struct Counting {
    bytes: u64,
}

impl Backend for Counting {
    fn description(&self) -> String {
        "a host".into()
    }

    fn scratch_bytes(&self, _: &Limits) -> u64 {
        0
    }

    fn reserve(&mut self, _: &Limits) -> Result<()> {
        Ok(())
    }

    fn allocate(&mut self, len: usize) -> Result<Buffer> {
        self.bytes += 4 * len as u64;
        HostStorage::allocate(len)
    }

    fn execute(&mut self, _: Checked<'_>) -> Result<()> {
        Ok(())
    }
}

#[test]
fn muon_on_the_host_is_charged_what_it_allocates_which_is_less_than_on_a_card() {
    let recipe = job(&[50], 4).recipe;
    let layout = Registry::builtin().assemble(&recipe.model).unwrap().layout;
    let muon = OptimizerSpec { algorithm: Algorithm::Muon, ..recipe.optimizer };
    let mut host = Counting::default();
    Optimizer::allocate(&mut host, &muon, &layout).unwrap();
    let [on_host, on_card] = [true, false]
        .map(|it| Footprint::of_state(&layout, Algorithm::Muon, Precision::F32, it).optimizer);
    assert_eq!(on_host, host.bytes);
    assert!(on_host < on_card, "{on_host} against {on_card}");
}
