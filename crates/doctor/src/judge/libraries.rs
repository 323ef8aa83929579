//! Whether a rank would find libraries that work.

use coord_nvidia::survey::{compilation_target, dll_stem_and_major};

use super::Case;
use crate::Version;
use crate::facts::{Libraries, Library};
use crate::rules::RULES;
use crate::verdict::Level::{Note, Problem, Warning};
use crate::verdict::Verdict;
use crate::wording::card_in_words;

const WHERE: &str = "in a Python that the worker's PATH leads to";

pub fn check(case: &Case<'_>) -> Vec<Verdict> {
    let Some(libraries) = &case.facts.libraries else { return vec![] };
    let mut verdicts = unloadable(case, libraries);
    if case.has_gpus() && case.driver_runs(&RULES.coord.oldest_cuda) {
        match libraries.are_usable {
            true => verdicts.extend(compiler(case, libraries)),
            false => verdicts.push(missing(case, libraries)),
        }
        let nccl = libraries.nccl.as_ref();
        verdicts.extend(unusable_nccl(case, nccl).or_else(|| hanging_nccl(case, nccl?)));
        verdicts.extend(infiniband(case, libraries));
    }
    verdicts
}

fn unloadable(case: &Case<'_>, libraries: &Libraries) -> Vec<Verdict> {
    let packages = case.packages().1;
    let is_needed = case.has_gpus() && libraries.are_usable;
    let each = [
        ("NVRTC", &libraries.nvrtc, Some(&packages.nvrtc), is_needed),
        ("cuBLASLt", &libraries.cublas, Some(&packages.blas), is_needed),
        ("NCCL", &libraries.nccl, Some(&packages.nccl), is_needed && case.has_several_ranks()),
        ("cuDNN", &libraries.cudnn, None, false),
    ];
    let verdicts = each.into_iter().filter_map(|(name, library, package, is_needed)| {
        let library = library.as_ref()?;
        let level = if is_needed { Problem } else { Warning };
        let message = format!("{name} does not load: {}", library.error.as_ref()?);
        let fix = format!("Remove {}, or install it again", library.path.display());
        let command = package.map(|package| format!("pip install --force-reinstall {package}"));
        Some(Verdict { command, ..Verdict::new(level, "library_broken", message).fix(fix) })
    });
    verdicts.collect()
}

fn missing(case: &Case<'_>, libraries: &Libraries) -> Verdict {
    let (cuda, packages) = case.packages();
    let major = |library: &Option<Library>| {
        let path = &library.as_ref()?.path;
        let in_name = Version::after(".so.", path.file_name()?.to_str()?).map(|it| it.major());
        in_name.or_else(|| Some(dll_stem_and_major(path)?.1))
    };
    let found = |name, library| match major(library) {
        Some(major) => format!("{name} for CUDA {major}"),
        None => format!("no {name}"),
    };
    let nvrtc = found("NVRTC", &libraries.nvrtc);
    let present = format!("there is {nvrtc} and {}", found("cuBLASLt", &libraries.cublas));
    let newest = major(&libraries.nvrtc).max(major(&libraries.cublas));
    let verdict = if newest.is_some_and(|major| !case.driver_runs(&Version::of(&[major]))) {
        let driver = case.driver_in_words();
        let message = format!("{present}, for which {} is too old", driver.trim_end_matches(','));
        Verdict::new(Problem, "libraries_too_new", message)
    } else {
        let message = format!("a rank needs NVRTC and cuBLASLt for CUDA {cuda}, and {present}");
        Verdict::new(Problem, "libraries_missing", message)
    };
    let variable = case.facts.system.search_path();
    verdict
        .fix(format!("Install those for CUDA {cuda} {WHERE}, or add their folders to {variable}"))
        .command(format!("pip install {} {}", packages.nvrtc, packages.blas))
}

/// NVRTC's own list decides, as it does in a rank.
fn compiler(case: &Case<'_>, libraries: &Libraries) -> Option<Verdict> {
    let nvrtc = libraries.nvrtc.as_ref().filter(|nvrtc| !nvrtc.architectures.is_empty())?;
    let version = nvrtc.version.as_ref()?;
    let (card, capability) = case.capabilities().find(|&(_, capability)| {
        let architecture = capability.major().saturating_mul(10).saturating_add(capability.minor());
        *capability >= RULES.coord.oldest_card
            && compilation_target(architecture as i32, &nvrtc.architectures).is_none()
    })?;
    let (cuda, packages) = case.packages();
    let message = format!("NVRTC {version} cannot compile for {}", card_in_words(card, capability));
    let fix = format!(
        "Install the latest for CUDA {cuda} {WHERE}. If {} is still chosen, put their folders first in {}",
        nvrtc.path.display(),
        case.facts.system.search_path()
    );
    let command = format!("pip install --upgrade {} {}", packages.nvrtc, packages.blas);
    Some(Verdict::new(Problem, "nvrtc_lacks_card", message).fix(fix).command(command))
}

fn unusable_nccl(case: &Case<'_>, nccl: Option<&Library>) -> Option<Verdict> {
    const SLOWER: &str = "several GPUs sum their gradients through host memory, which is slower";
    if case.facts.system.is_windows() {
        let message = format!("NCCL does not exist for Windows, so {SLOWER}");
        return case.has_several_ranks().then(|| Verdict::new(Note, "nccl_missing", message));
    }
    let oldest = &RULES.coord.oldest_nccl;
    let unusable = |fault| format!("NCCL, which a job on several GPUs would use, {fault}");
    let (level, check, message) = match nccl {
        None => (Warning, "nccl_missing", format!("NCCL is missing, so {SLOWER}")),
        Some(Library { version: Some(version), .. }) if version < oldest => {
            (Problem, "nccl_too_old", unusable(format!("is {version}, and older than {oldest}")))
        }
        Some(library) => {
            let cuda = library.cuda?;
            let (_, reason) = case.misfit(&Version::of(&[cuda, u32::MAX]))?;
            (
                Problem,
                "nccl_for_other_cuda",
                unusable(format!("is built for CUDA {cuda}, and {reason}")),
            )
        }
    };
    let verdict = Verdict::new(if case.has_several_ranks() { level } else { Note }, check, message);
    let package = &case.packages().1.nccl;
    let fix = format!(
        "Install it {WHERE}. If another is still chosen, put its folder first in LD_LIBRARY_PATH"
    );
    // The packages for all versions of CUDA install the same file, so one that is there may be stale.
    let again = if nccl.is_some() { "--upgrade --force-reinstall " } else { "" };
    Some(verdict.fix(fix).command(format!("pip install {again}{package}")))
}

fn hanging_nccl(case: &Case<'_>, nccl: &Library) -> Option<Verdict> {
    let version = nccl.version.as_ref()?;
    let (how, sound) = RULES.nccl_hang(version)?;
    let level = if case.has_several_ranks() { Warning } else { Note };
    let message = format!("NCCL {version}, which a job on several GPUs would use, {how}");
    let fix = format!(
        "Install {sound} or newer {WHERE}. If {} is still chosen, put the new one's folder first in LD_LIBRARY_PATH",
        nccl.path.display()
    );
    let command = format!("pip install '{}>={sound}'", case.packages().1.nccl);
    Some(Verdict::new(level, "nccl_hangs", message).fix(fix).command(command))
}

/// NCCL itself says so only at NCCL_DEBUG=INFO.
fn infiniband(case: &Case<'_>, libraries: &Libraries) -> Option<Verdict> {
    if libraries.rdma_adapters.is_empty() || libraries.libibverbs.is_some() {
        return None;
    }
    let message = format!(
        "there is InfiniBand or RoCE ({}) but no libibverbs, so NCCL would reach other hosts over TCP, which is far slower",
        libraries.rdma_adapters.join(", ")
    );
    let level = if case.has_peers { Warning } else { Note };
    let verdict = Verdict::new(level, "libibverbs_missing", message)
        .fix("Install libibverbs and its drivers, which are part of rdma-core");
    let system = &case.facts.system;
    Some(if system.is_like("debian") {
        verdict.command("sudo apt install libibverbs1 ibverbs-providers")
    } else if system.is_like("fedora") || system.is_like("rhel") {
        verdict.command("sudo dnf install libibverbs")
    } else {
        verdict
    })
}
