//! The adapters that wgpu finds, and which of them a worker offers.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Gpu, WgpuTraits};

/// In a rank's environment: the ids of the job's adapters on its host, with commas between.
pub const ADAPTERS_VARIABLE: &str = "COORD_RANK_ADAPTERS";

/// `None` in a build without wgpu. It calls drivers, so it runs in a process that may hang.
pub type ListAdapters = fn() -> Option<Vec<Adapter>>;

pub const BUILT_WITHOUT_WGPU: &str =
    "this program was built without wgpu. Build it again without --no-default-features";

/// From the fastest to the slowest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AdapterKind {
    Discrete,
    Integrated,
    /// The processors, behind a graphics driver.
    Software,
}

/// A GPU as Vulkan, DirectX 12 or Metal shows it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Adapter {
    pub id: String,
    pub name: String,
    pub api: String,
    pub driver: String,
    pub kind: AdapterKind,
    pub is_nvidia: bool,
    pub memory_bytes: u64,
    pub has_f16: bool,
    pub has_subgroups: bool,
    /// Why no rank can train on it.
    pub unusable: Option<String>,
}

impl fmt::Display for Adapter {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let software = if self.kind == AdapterKind::Software { ", in software" } else { "" };
        write!(formatter, "{} ({}{software})", self.name, self.api)
    }
}

impl Adapter {
    /// Those that `--device wgpu` takes. One of software serves `software_slots` ranks.
    pub fn asked_for(all: &[Self], software_slots: u32) -> Vec<Gpu> {
        let gpus = fastest(all.iter());
        match gpus.first().filter(|gpu| gpu.wgpu.is_some_and(|it| it.is_software)) {
            Some(gpu) => {
                let memory_bytes = gpu.memory_bytes / u64::from(software_slots);
                vec![Gpu { memory_bytes, ..gpu.clone() }; software_slots as usize]
            }
            None => gpus,
        }
    }

    /// Those that `--device auto` takes where CUDA has no GPU. NVIDIA's are faster with CUDA, and
    /// software is slower than our own code for the processors.
    pub fn taken_unasked(all: &[Self]) -> Vec<Gpu> {
        fastest(all.iter().filter(|it| !it.is_nvidia && it.kind != AdapterKind::Software))
    }

    /// The cause and its fix. `all` is what a [`ListAdapters`] gives.
    pub fn why_none_is_usable(all: Option<&[Self]>) -> String {
        match all {
            None => BUILT_WITHOUT_WGPU.into(),
            Some([adapter @ Self { unusable: Some(cause), .. }, ..]) => {
                format!("{adapter} cannot be used: {cause}")
            }
            Some(_) => {
                "no driver for Vulkan, DirectX 12 or Metal shows one. Install the card's own \
                driver. On Debian and Ubuntu that of AMD and Intel is mesa-vulkan-drivers, and its \
                user must be in the group render"
                    .into()
            }
        }
    }

    pub fn as_gpu(&self) -> Gpu {
        let is_software = self.kind == AdapterKind::Software;
        Gpu {
            uuid: self.id.clone(),
            name: self.to_string(),
            memory_bytes: self.memory_bytes,
            architecture: 0,
            wgpu: Some(WgpuTraits { has_f16: self.has_f16, is_software }),
        }
    }
}

/// Every step waits for the slowest rank, so an integrated GPU beside a card would hold it back.
fn fastest<'a>(adapters: impl Iterator<Item = &'a Adapter> + Clone) -> Vec<Gpu> {
    let usable = adapters.filter(|it| it.unusable.is_none());
    let best = usable.clone().map(|it| it.kind).min();
    usable.filter(|it| Some(it.kind) == best).map(Adapter::as_gpu).collect()
}

#[cfg(test)]
mod tests {
    use super::AdapterKind::{Discrete, Integrated, Software};
    use super::*;

    fn adapter(id: &str, kind: AdapterKind) -> Adapter {
        Adapter {
            id: id.into(),
            name: id.into(),
            api: "Vulkan".into(),
            driver: String::new(),
            kind,
            is_nvidia: id == "nvidia",
            memory_bytes: 12,
            has_f16: true,
            has_subgroups: true,
            unusable: (id == "old").then(|| "it is old".into()),
        }
    }

    #[test]
    fn only_the_fastest_kind_is_taken_and_software_or_nvidia_only_when_asked_for() {
        let all = [
            adapter("llvmpipe", Software),
            adapter("old", Discrete),
            adapter("intel", Integrated),
            adapter("nvidia", Discrete),
            adapter("amd", Discrete),
        ];
        let ids = |gpus: Vec<Gpu>| Vec::from_iter(gpus.into_iter().map(|gpu| gpu.uuid)).join(" ");
        let unasked = [0, 1, 2, 3, 4, 5].map(|count| ids(Adapter::taken_unasked(&all[..count])));
        assert_eq!(unasked, ["", "", "", "intel", "intel", "amd"]);
        let asked = [0, 2, 3, 4, 5].map(|count| ids(Adapter::asked_for(&all[..count], 2)));
        assert_eq!(asked, ["", "llvmpipe llvmpipe", "intel", "nvidia", "nvidia amd"]);
        assert_eq!(Adapter::asked_for(&all[..1], 3)[2].memory_bytes, 4);
    }
}
