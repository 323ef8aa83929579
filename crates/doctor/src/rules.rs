//! `rules.toml`, and the questions that it answers.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use serde::Deserialize;

use crate::Version;

pub static RULES: LazyLock<Rules> = LazyLock::new(|| {
    toml::from_str(include_str!("../rules.toml")).expect("the tests have read the same text")
});

type Table<T> = BTreeMap<Version, T>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rules {
    pub coord: Needs,
    nccl_hangs: Table<String>,
    pub wsl: Wsl,
    families: Table<Family>,
    paired_drivers: Table<Version>,
    first_cuda_for_cards: Table<Version>,
    pub packages: Table<Packages>,
    pub pytorch: PyTorch,
    pub tensorflow: TensorFlow,
}

#[derive(Deserialize)]
pub struct Needs {
    pub oldest_cuda: Version,
    pub oldest_card: Version,
    pub oldest_nccl: Version,
    pub free_disk_gib: u64,
    pub free_shared_memory_mib: u64,
}

#[derive(Deserialize)]
pub struct Wsl {
    pub oldest_driver: Version,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Family {
    linux: Version,
    windows: Version,
    oldest_card: Option<Version>,
}

#[derive(Deserialize)]
pub struct Packages {
    pub nvrtc: String,
    pub blas: String,
    pub nccl: String,
}

#[derive(Deserialize)]
pub struct PyTorch {
    pub index: String,
    pub builds: Table<Vec<Version>>,
}

#[derive(Deserialize)]
pub struct TensorFlow {
    pub first_with_extra: Version,
    builds: Table<TensorFlowBuild>,
}

#[derive(Deserialize)]
pub struct TensorFlowBuild {
    pub cuda: Version,
    pub cudnn: Version,
}

/// The last entry that is not newer than `version`.
fn in_force<'a, T>(table: &'a Table<T>, version: &Version) -> Option<&'a T> {
    table.range(..=version).next_back().map(|(_, entry)| entry)
}

impl Rules {
    /// `None` for a major version that the rules do not know.
    fn family(&self, cuda: &Version) -> Option<&Family> {
        let (first, family) = self.families.range(..=cuda).next_back()?;
        (first.major() == cuda.major()).then_some(family)
    }

    pub fn oldest_driver(&self, cuda: &Version, is_wsl: bool) -> Option<&Version> {
        self.family(cuda).map(|family| if is_wsl { &family.windows } else { &family.linux })
    }

    pub fn oldest_card(&self, cuda: &Version) -> Option<&Version> {
        self.family(cuda)?.oldest_card.as_ref()
    }

    pub fn first_cuda_for(&self, card: &Version) -> Option<&Version> {
        self.first_cuda_for_cards.get(&Version::of(&[card.major()]))
    }

    pub fn paired_driver(&self, cuda: &Version) -> Option<&Version> {
        self.paired_drivers.get(&cuda.release())
    }

    /// The newest CUDA that came with this branch of drivers, or with an older one.
    pub fn cuda_of(&self, driver: &Version) -> Option<&Version> {
        let mut paired = self.paired_drivers.iter().rev();
        paired.find(|(_, paired)| paired.major() <= driver.major()).map(|(cuda, _)| cuda)
    }

    /// How this NCCL hangs, and the next release that is not known to.
    pub fn nccl_hang(&self, nccl: &Version) -> Option<(&str, &Version)> {
        let how = in_force(&self.nccl_hangs, nccl).filter(|how| !how.is_empty())?;
        let (sound, _) = self.nccl_hangs.range(nccl..).find(|(_, how)| how.is_empty())?;
        Some((how, sound))
    }

    pub fn tensorflow_build(&self, release: &Version) -> Option<&TensorFlowBuild> {
        in_force(&self.tensorflow.builds, release)
    }
}
