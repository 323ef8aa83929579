//! Gathers a host's facts. The probes run side by side, and one that fails costs only its own facts.

mod files;
mod frameworks;
mod processes;
mod questions;
mod smi;

use std::path::Path;
use std::sync::Mutex;

use coord_job::Gpu;
use futures_util::future::{OptionFuture, join_all};
use serde::de::DeserializeOwned;

use crate::Version;
use crate::facts::{
    Card, Driver, Facts, FailedProbe, Failure, Installed, Libraries, Library, Probe,
};
use crate::rules::RULES;
use files::Files;
pub(crate) use files::WSL_FOLDER;
pub use processes::{Processes, SUBCOMMAND};
pub use questions::{Question, libraries, print_answer};

const SHARED_MEMORY: &str = "/dev/shm";

/// The only way from here to a host.
#[allow(async_fn_in_trait, reason = "every caller knows the type that it calls")]
pub trait Prober {
    /// A program's standard output.
    async fn run(&self, program: &Path, arguments: &[&str]) -> Result<String, Failure>;

    /// The JSON of a `Result` that holds [`Question::answer`] or a [`Failure`].
    async fn ask(&self, question: &Question) -> Result<String, Failure>;
}

/// Everything. The free disk space is that under `folder`.
pub async fn facts(prober: &impl Prober, folder: &Path) -> Facts {
    let host = Host { prober, failures: Mutex::default() };
    let (
        mut facts,
        (library, mut libraries),
        visible_gpus,
        adapters,
        frameworks,
        disk,
        shared_memory,
    ) = tokio::join!(
        host.files_and_programs(),
        host.driver_and_libraries(true),
        host.find::<Vec<Gpu>>(Probe::Gpus, Question::VisibleGpus),
        host.find(Probe::Adapters, Question::Adapters),
        host.find(Probe::Files, Question::Frameworks),
        host.find(Probe::Files, Question::Space(folder.into())),
        host.ask(Question::Space(SHARED_MEMORY.into())),
    );
    // With a compatibility package, the library runs a newer CUDA than the kernel's driver.
    facts.driver.cuda = library.cuda.or(facts.driver.cuda);
    facts.driver.file = library.file;
    if facts.driver.cuda.is_none() {
        facts.driver.cuda = facts.driver.version.as_ref().and_then(|it| RULES.cuda_of(it)).cloned();
    }
    if let (Some(libraries), Some(cuda)) = (&mut libraries, &facts.driver.cuda) {
        libraries.are_usable &= *cuda >= RULES.coord.oldest_cuda;
    }
    if let Some(gpus) = visible_gpus {
        facts.set_visible_gpus(gpus);
    }
    Facts {
        adapters: adapters.unwrap_or_default(),
        libraries,
        frameworks: frameworks.unwrap_or_default(),
        disk,
        shared_memory: shared_memory.ok(),
        failed_probes: host.failures.into_inner().unwrap(),
        ..facts
    }
}

/// What a launch has time for: no program is run, and no library but the driver's is loaded.
pub async fn quick_facts(prober: &impl Prober, folder: &Path) -> Facts {
    let host = Host { prober, failures: Mutex::default() };
    let ((driver, libraries), disk, shared_memory) = tokio::join!(
        host.driver_and_libraries(false),
        host.ask(Question::Space(folder.into())),
        host.ask(Question::Space(SHARED_MEMORY.into())),
    );
    Facts {
        driver,
        libraries,
        disk: disk.ok(),
        shared_memory: shared_memory.ok(),
        ..Facts::default()
    }
}

struct Host<'a, P> {
    prober: &'a P,
    failures: Mutex<Vec<FailedProbe>>,
}

impl<P: Prober> Host<'_, P> {
    async fn ask<T: DeserializeOwned>(&self, question: Question) -> Result<T, Failure> {
        serde_json::from_str(&self.prober.ask(&question).await?).map_err(Failure::new)?
    }

    fn noted<T>(&self, probe: Probe, result: Result<T, Failure>) -> Option<T> {
        let note = |failure| self.failures.lock().unwrap().push(FailedProbe { probe, failure });
        result.map_err(note).ok()
    }

    async fn find<T: DeserializeOwned>(&self, probe: Probe, question: Question) -> Option<T> {
        self.noted(probe, self.ask(question).await)
    }

    async fn files_and_programs(&self) -> Facts {
        let files: Files = self.find(Probe::Files, Question::Files).await.unwrap_or_default();
        let nvcc = files.nvcc.map(async |path| Installed { version: self.nvcc(&path).await, path });
        let (smi, nvcc, toolkits) = tokio::join!(
            self.cards(files.nvidia_smi.as_deref()),
            OptionFuture::from(nvcc),
            join_all(files.toolkits.into_iter().map(|toolkit| self.with_version(toolkit))),
        );
        let (mut driver, gpus) = smi.unwrap_or_default();
        driver.version = driver.version.or(files.kernel_module);
        let Files { system, cuda_link, .. } = files;
        Facts { system, driver, gpus, toolkits, cuda_link, nvcc, ..Facts::default() }
    }

    async fn nvcc(&self, program: &Path) -> Option<Version> {
        let output = self.noted(Probe::Nvcc, self.prober.run(program, &["--version"]).await)?;
        Version::after("release ", &output)
    }

    async fn with_version(&self, mut toolkit: Installed) -> Installed {
        if toolkit.version.is_none() {
            toolkit.version = self.nvcc(&toolkit.path.join("bin/nvcc")).await;
        }
        toolkit
    }

    async fn cards(&self, nvidia_smi: Option<&Path>) -> Option<(Driver, Vec<Card>)> {
        let Some(program) = nvidia_smi else {
            let gpus: Vec<Gpu> = self.ask(Question::Cards).await.ok()?;
            return Some((Driver::default(), gpus.iter().map(Card::from).collect()));
        };
        let (driver, mut cards) =
            self.noted(Probe::NvidiaSmi, smi::ask(self.prober, program).await)?;
        let processes: Vec<_> =
            cards.iter_mut().flat_map(|it| &mut it.processes).flatten().collect();
        if !processes.is_empty() {
            let pids = processes.iter().map(|process| process.pid).collect();
            let users: Vec<_> = self.ask(Question::Users(pids)).await.unwrap_or_default();
            processes.into_iter().zip(users).for_each(|(process, user)| process.user = user);
        }
        Some((driver, cards))
    }

    async fn driver_and_libraries(&self, load: bool) -> (Driver, Option<Libraries>) {
        let answer = self.ask(Question::Driver).await;
        let is_stuck = answer.as_ref().is_err_and(|failure| failure.timed_out);
        let driver: Driver = self.noted(Probe::Driver, answer).unwrap_or_default();
        if is_stuck {
            return (driver, None);
        }
        // A host without a driver shows what it would load under a new one.
        let cuda = driver.cuda.as_ref().map_or(u32::MAX, Version::major);
        let mut libraries = self.find(Probe::Libraries, Question::Libraries(cuda)).await;
        if let Some(Libraries { nvrtc, cublas, nccl, cudnn, .. }) =
            libraries.as_mut().filter(|_| load)
        {
            join_all([nvrtc, cublas, nccl, cudnn].into_iter().flatten().map(|it| self.load(it)))
                .await;
        }
        (driver, libraries)
    }

    async fn load(&self, library: &mut Library) {
        match self.ask(Question::Load(library.path.clone())).await {
            Err(failure) if !failure.timed_out => library.error = Some(failure.message),
            Err(Failure { message, timed_out }) => {
                let message = format!("loading {} gave {message}", library.path.display());
                self.noted::<()>(Probe::Libraries, Err(Failure { message, timed_out }));
            }
            Ok(loaded) => *library = loaded,
        }
    }
}
