//! Whether PyTorch and TensorFlow can use the GPUs. A launch needs neither.

use std::cmp::Reverse;

use super::Case;
use super::fit::Misfit;
use crate::Version;
use crate::facts::{Framework, FrameworkKind};
use crate::rules::RULES;
use crate::verdict::Level::Warning;
use crate::verdict::Verdict;

pub fn check(case: &Case<'_>) -> Vec<Verdict> {
    let frameworks = case.facts.frameworks.iter().filter(|_| case.has_gpus());
    let verdict = |framework: &Framework| match framework.name {
        FrameworkKind::PyTorch => pytorch(case, framework),
        FrameworkKind::TensorFlow => tensorflow(case, framework),
    };
    frameworks.filter_map(verdict).collect()
}

fn verdict(check: &'static str, framework: &Framework, fault: &str) -> Verdict {
    let Framework { name, version, path, cuda, .. } = framework;
    let built = cuda.as_ref().map_or("without CUDA".into(), |cuda| format!("for CUDA {cuda}"));
    let message = format!("{name:?} {version} in {} is built {built}, {fault}", path.display());
    Verdict::new(Warning, check, message)
}

fn without_cuda(framework: &Framework) -> Verdict {
    verdict("framework_without_cuda", framework, "so it cannot use the GPUs")
}

fn for_other_cuda(framework: &Framework, reason: &str) -> Verdict {
    verdict("framework_for_other_cuda", framework, &format!("and {reason}"))
}

/// Its wheels bring their own libraries, so a toolkit matters only to extensions.
fn pytorch(case: &Case<'_>, framework: &Framework) -> Option<Verdict> {
    let verdict = match &framework.cuda {
        None => without_cuda(framework),
        Some(cuda) => match case.misfit(cuda) {
            Some((_, reason)) => for_other_cuda(framework, &reason),
            None => return extensions(case, framework, cuda),
        },
    };
    let installed = Version::parse(&framework.version).map(|version| version.release());
    let builds = RULES.pytorch.builds.iter();
    let builds = builds.flat_map(|(release, all)| all.iter().map(move |cuda| (release, cuda)));
    let fitting = builds.filter(|(_, cuda)| case.misfit(cuda).is_none());
    // The builds for a newer CUDA drop old cards sooner than that CUDA does.
    let best = fitting.max_by_key(|&(release, cuda)| {
        let is_installed = Some(release) == installed.as_ref();
        (is_installed, release, *cuda >= RULES.coord.oldest_cuda, Reverse(cuda))
    });
    let Some((release, cuda)) = best else {
        let fix = "No known build suits this driver and these cards. Upgrade the driver first";
        return Some(verdict.fix(fix));
    };
    let index = format!("{}/cu{}{}", RULES.pytorch.index, cuda.major(), cuda.minor());
    let command = format!("pip install --force-reinstall 'torch=={release}.*' --index-url {index}");
    Some(verdict.fix(format!("Install the build for CUDA {cuda}")).command(command))
}

fn extensions(case: &Case<'_>, framework: &Framework, cuda: &Version) -> Option<Verdict> {
    let nvcc =
        case.facts.nvcc.as_ref()?.version.as_ref().filter(|it| it.major() != cuda.major())?;
    let fault = format!("and nvcc is {nvcc}. It runs, but refuses to build extensions");
    let fix = format!(
        "To build one, put a toolkit of CUDA {} first on PATH and in CUDA_HOME",
        cuda.major()
    );
    Some(verdict("framework_differs_from_nvcc", framework, &fault).fix(fix))
}

fn tensorflow(case: &Case<'_>, framework: &Framework) -> Option<Verdict> {
    let newest = "pip install --upgrade 'tensorflow[and-cuda]'";
    let Some(cuda) = &framework.cuda else {
        let command = format!("pip uninstall tensorflow-cpu; {newest}");
        return Some(without_cuda(framework).fix("Install the build for GPUs").command(command));
    };
    if let Some((misfit, reason)) = case.misfit(cuda) {
        let verdict = for_other_cuda(framework, &reason);
        return Some(match misfit {
            Misfit::OldDriver => case.with_driver_for(cuda, verdict),
            Misfit::OldCard => verdict.fix("Install an older TensorFlow"),
            Misfit::NewCard => verdict.fix("It has to compile its PTX as it starts, which is slow and may fail. Install a newer one").command(newest),
        });
    }
    let found = &case.facts.libraries.as_ref()?.runtimes;
    let wanted = [
        Some(runtime_name(cuda)),
        framework.cudnn.as_ref().map(|it| format!("libcudnn.so.{}", it.major())),
    ];
    let missing: Vec<_> =
        wanted.into_iter().flatten().filter(|name| !found.contains(name)).collect();
    let fault = format!("and finds no {}, so it falls back to the CPU", missing.join(" and no "));
    let verdict =
        (!missing.is_empty()).then(|| verdict("framework_lacks_libraries", framework, &fault))?;
    let version = Version::parse(&framework.version);
    Some(match version.filter(|it| *it >= RULES.tensorflow.first_with_extra) {
        Some(version) => verdict
            .fix("Install its libraries")
            .command(format!("pip install 'tensorflow[and-cuda]=={version}'")),
        None => verdict.fix("Install those, or a TensorFlow that brings its own").command(newest),
    })
}

/// The name had the minor version until CUDA 11, all of which kept that of 11.0.
fn runtime_name(cuda: &Version) -> String {
    match cuda.major() {
        ..11 => format!("libcudart.so.{}", cuda.release()),
        11 => "libcudart.so.11.0".into(),
        major => format!("libcudart.so.{major}"),
    }
}
