//! What a probe is asked, and how it finds out. Any of this may hang, on a dead mount or in a driver.

use std::path::{Path, PathBuf};

use anyhow::Result;
use coord_job::ListAdapters;
use coord_nvidia::survey::{self, Surroundings};
use serde::{Deserialize, Serialize};
use serde_json::to_string as json;

use super::{files, frameworks};
use crate::Version;
use crate::facts::{Driver, Failure, Libraries, Library, Space};

#[derive(Debug, Serialize, Deserialize)]
pub enum Question {
    Files,
    Frameworks,
    Space(PathBuf),
    /// Who runs these processes.
    Users(Vec<u32>),
    Driver,
    /// Every card, whatever CUDA_VISIBLE_DEVICES says.
    Cards,
    VisibleGpus,
    Adapters,
    /// Which files a rank gets under a driver for this major version of CUDA.
    Libraries(u32),
    Load(PathBuf),
}

/// The child's side of [`super::Processes`].
pub fn print_answer(question: &str, adapters: ListAdapters) -> Result<()> {
    let answer =
        serde_json::from_str::<Question>(question)?.answer(&Surroundings::current(), adapters);
    println!("\n{}", json(&answer.map_err(|error| Failure::new(format!("{error:#}"))))?);
    Ok(())
}

impl Question {
    pub fn answer(&self, host: &Surroundings, adapters: ListAdapters) -> Result<serde_json::Value> {
        use serde_json::to_value;
        Ok(match self {
            Self::Files => to_value(files::read(host)),
            Self::Frameworks => to_value(frameworks::find(host)),
            Self::Space(path) => to_value(space(path)?),
            Self::Users(pids) => to_value(files::users(host, pids)),
            Self::Driver => to_value(driver()?),
            Self::Cards => to_value(survey::all_gpus()?),
            Self::VisibleGpus => to_value(coord_nvidia::visible_gpus()?),
            Self::Adapters => to_value(adapters().unwrap_or_default()),
            Self::Libraries(cuda) => {
                to_value(libraries(host, *cuda, survey::has_card_before_turing))
            }
            Self::Load(file) => to_value(load(file)?),
        }?)
    }
}

fn space(path: &Path) -> Result<Space> {
    let (free_bytes, total_bytes) = coord_os::files::space(path)?;
    Ok(Space { path: std::path::absolute(path)?, free_bytes, total_bytes })
}

fn driver() -> Result<Driver> {
    let survey::Installed { major_version, minor_version, file } = survey::driver()?;
    Ok(Driver { version: None, cuda: Some(Version::of(&[major_version, minor_version])), file })
}

/// The answer to [`Question::Libraries`]. `needs_12` tells whether a card is too old for CUDA 13.
pub fn libraries(host: &Surroundings, cuda: u32, needs_12: impl Fn() -> bool) -> Libraries {
    let choice = survey::libraries(host, cuda, needs_12);
    let unloaded = |path: Option<PathBuf>| {
        path.map(|path| Library {
            version: files::library_version(&path),
            path,
            ..Library::default()
        })
    };
    let runtimes = ["libcudart.so.*", "libcudnn.so.*"].map(|it| survey::library_names(host, it));
    let mut runtimes = runtimes.concat();
    runtimes.sort();
    runtimes.dedup();
    Libraries {
        are_usable: choice.is_usable,
        nvrtc: unloaded(choice.nvrtc),
        cublas: unloaded(choice.blas),
        nccl: unloaded(choice.nccl),
        cudnn: unloaded(choice.cudnn),
        runtimes,
        rdma_adapters: files::rdma_adapters(host),
        libibverbs: survey::libibverbs(host),
    }
}

fn load(file: &Path) -> Result<Library> {
    let survey::Loaded { version, cuda, architectures } = survey::load(file)?;
    let version = (!version.is_empty()).then(|| Version::of(&version));
    Ok(Library { path: file.into(), version, cuda, architectures, error: None })
}
