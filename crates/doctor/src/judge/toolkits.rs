//! Whether what `nvcc` builds would run. coord itself needs no toolkit, so nothing here stops a launch.

use super::fit::Misfit;
use super::{Case, quoted};
use crate::Version;
use crate::facts::{Facts, Installed};
use crate::rules::RULES;
use crate::verdict::Level::{Note, Warning};
use crate::verdict::Verdict;

pub fn check(case: &Case<'_>) -> Vec<Verdict> {
    let facts = case.facts;
    let nvcc = facts.nvcc.as_ref().and_then(|nvcc| nvcc.version.as_ref());
    let linked = linked(facts).and_then(|toolkit| toolkit.version.as_ref());
    let misfit = nvcc.or(linked).and_then(|cuda| misfit(case, cuda));
    let explanation = nvcc.filter(|_| misfit.is_none()).and_then(|nvcc| explanation(facts, nvcc));
    [misfit, explanation, broken_link(case), other_nvcc(case)].into_iter().flatten().collect()
}

/// What `/usr/local/cuda` is, or leads to.
fn linked(facts: &Facts) -> Option<&Installed> {
    facts.toolkits.iter().find(|toolkit| match &facts.cuda_link {
        Some(link) => toolkit.path == link.target,
        None => toolkit.path.ends_with("usr/local/cuda"),
    })
}

fn newest_that_fits<'a>(case: &Case<'a>) -> Option<&'a Installed> {
    let fits =
        |it: &&Installed| it.version.as_ref().is_some_and(|cuda| case.misfit(cuda).is_none());
    case.facts.toolkits.iter().filter(fits).max_by_key(|toolkit| &toolkit.version)
}

fn switch_to(toolkit: &Installed) -> String {
    let path = quoted(&toolkit.path);
    format!("export CUDA_HOME={path} PATH={path}/bin:$PATH")
}

fn misfit(case: &Case<'_>, cuda: &Version) -> Option<Verdict> {
    let (misfit, reason) = case.misfit(cuda)?;
    let message = format!("the toolkit in use is CUDA {}, and {reason}", cuda.release());
    let verdict = |check| Verdict::new(Warning, check, message);
    let verdict = match misfit {
        Misfit::OldDriver => case.with_driver_for(cuda, verdict("toolkit_too_new_for_driver")),
        Misfit::OldCard => {
            verdict("toolkit_too_new_for_card").fix("Install an older toolkit beside it")
        }
        Misfit::NewCard => {
            verdict("toolkit_too_old_for_card").fix("Install a newer toolkit beside it")
        }
    };
    Some(match newest_that_fits(case) {
        Some(other) => {
            verdict.fix("Use the toolkit that suits this host").command(switch_to(other))
        }
        None => verdict,
    })
}

fn explanation(facts: &Facts, nvcc: &Version) -> Option<Verdict> {
    let driver = facts.driver.cuda.as_ref().filter(|&driver| driver != nvcc)?;
    let why = if nvcc < driver {
        "nvidia-smi shows the newest CUDA that the driver supports, not one that is installed, and a driver runs every older one".into()
    } else {
        let paired = RULES.paired_driver(nvcc).filter(|_| !facts.system.has_windows_driver());
        let needed = paired.map_or("a newer driver".into(), |it| format!("driver {it}"));
        format!(
            "a driver runs the machine code of every CUDA {}. Only PTX from this nvcc needs {needed}, so compile with -arch=native",
            nvcc.major()
        )
    };
    let message =
        format!("nvidia-smi shows CUDA {driver} and nvcc shows {nvcc}. That is fine: {why}");
    Some(Verdict::new(Note, "versions_differ_harmlessly", message))
}

fn broken_link(case: &Case<'_>) -> Option<Verdict> {
    let link = case.facts.cuda_link.as_ref().filter(|link| link.is_broken)?;
    let message = format!("/usr/local/cuda points to {}, which is gone", link.target.display());
    let verdict = Verdict::new(Warning, "cuda_link_broken", message);
    Some(match newest_that_fits(case) {
        Some(toolkit) => verdict
            .fix("Point it to one that is there")
            .command(format!("sudo ln -sfn {} /usr/local/cuda", quoted(&toolkit.path))),
        None => verdict.fix("Remove the link").command("sudo rm /usr/local/cuda"),
    })
}

fn other_nvcc(case: &Case<'_>) -> Option<Verdict> {
    let nvcc = case.facts.nvcc.as_ref()?;
    let on_path = nvcc.version.as_ref()?;
    let toolkit = linked(case.facts)?;
    let linked = toolkit.version.as_ref()?.release();
    let message = format!(
        "{} is CUDA {on_path} and /usr/local/cuda is {linked}, so a build may mix the two",
        nvcc.path.display()
    );
    let verdict = Verdict::new(Warning, "nvcc_is_not_the_linked_one", message);
    let command = switch_to(newest_that_fits(case).unwrap_or(toolkit));
    (*on_path != linked).then(|| verdict.fix("Use one toolkit for both").command(command))
}
