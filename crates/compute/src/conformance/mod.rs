//! Holds any backend to the [`Reference`]. A case is run on both with the same data, and then
//! every buffer that it made is compared, inputs and surrounding memory included.

mod cases;
mod compare;
mod exact;
mod formats;
pub(crate) mod layers;
mod production;
mod suite;
#[cfg(test)]
mod tests;
mod trial;

use anyhow::{Context, Result};

use crate::cpu::CpuBackend;
use crate::reference::Reference;
use crate::{Backend, Limits};
use cases::Case;
use trial::{Observed, Placement, Trial};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Every operation and variant once, on tiny shapes: the check before a job's first step.
    Quick,
    /// Also edge cases, larger shapes, unaligned buffers and a second run for the same bits.
    Full,
    /// The shapes of real jobs, for real GPUs. The CPU backend stands in for the reference, which
    /// would take hours.
    Production,
}

#[derive(Debug)]
pub struct Outcome {
    /// The operation, then its shape and variant.
    pub case: String,
    pub result: Result<()>,
}

/// Runs every case, going on past failures. It calls [`Backend::reserve`] with limits of its own,
/// so a model must reserve after it, not before.
pub fn run(backend: &mut dyn Backend, depth: Depth) -> Vec<Outcome> {
    run_reporting(backend, depth, &mut |_| {})
}

/// What [`run_reporting`] tells as it happens, so that a hang or a crash can be traced to its case.
pub enum Progress<'a> {
    Started(&'a str),
    Ended(&'a Outcome),
}

/// As [`run`], and tells of each case.
pub fn run_reporting(
    backend: &mut dyn Backend,
    depth: Depth,
    report: &mut dyn FnMut(Progress<'_>),
) -> Vec<Outcome> {
    run_chosen(backend, depth, |_| true, report)
}

/// As [`run`], but fails with the first case that does.
pub fn check(backend: &mut dyn Backend, depth: Depth) -> Result<()> {
    first_failure(run(backend, depth), backend)
}

/// The quick check, of the cases whose names start with one of `operations`.
pub(crate) fn check_some(backend: &mut dyn Backend, operations: &[&str]) -> Result<()> {
    let chosen = |case: &Case| operations.iter().any(|name| case.name.starts_with(name));
    first_failure(run_chosen(backend, Depth::Quick, chosen, &mut |_| {}), backend)
}

fn run_chosen(
    backend: &mut dyn Backend,
    depth: Depth,
    chosen: impl FnMut(&Case) -> bool,
    report: &mut dyn FnMut(Progress<'_>),
) -> Vec<Outcome> {
    let (limits, cases) = suite::at(depth, backend.precision());
    let mut peer = match backend.reserve(&limits).and_then(|()| peer(depth, &limits)) {
        Ok(peer) => peer,
        Err(error) => {
            let outcome = Outcome { case: format!("reserve {limits:?}"), result: Err(error) };
            report(Progress::Ended(&outcome));
            return vec![outcome];
        }
    };
    let outcome = |case: Case| {
        report(Progress::Started(&case.name));
        let result = run_case(backend, &mut *peer, &case, depth);
        let outcome = Outcome { case: case.name, result };
        report(Progress::Ended(&outcome));
        outcome
    };
    cases.into_iter().filter(chosen).map(outcome).collect()
}

fn peer(depth: Depth, limits: &Limits) -> Result<Box<dyn Backend>> {
    if depth != Depth::Production {
        return Ok(Box::new(Reference::default()));
    }
    let mut cpu = CpuBackend::new(std::thread::available_parallelism()?.get())?;
    cpu.reserve(limits)?;
    Ok(Box::new(cpu))
}

fn first_failure(outcomes: Vec<Outcome>, backend: &dyn Backend) -> Result<()> {
    let (cases, failures) = (outcomes.len(), outcomes.iter().filter(|o| o.result.is_err()).count());
    outcomes.into_iter().try_for_each(|Outcome { case, result }| {
        result.with_context(|| {
            let backend = backend.description();
            format!("{backend} fails {failures} of {cases} checks of its operations, first {case}")
        })
    })
}

fn run_case(
    backend: &mut dyn Backend,
    peer: &mut dyn Backend,
    case: &Case,
    depth: Depth,
) -> Result<()> {
    let precision = backend.precision();
    let expected = Trial::run_for(precision, peer, Placement::Aligned, case)?;
    let agrees = |found: &[Observed]| compare::agree(&expected, found, case.tolerance, precision);
    let first = Trial::run(backend, Placement::Aligned, case)?;
    agrees(&first)?;
    if depth != Depth::Quick {
        let second = Trial::run(backend, Placement::Aligned, case)?;
        compare::identical(&first, &second).context("a second run gives other bits")?;
    }
    if depth == Depth::Full {
        Trial::run(backend, Placement::Unaligned, case)
            .and_then(|unaligned| agrees(&unaligned))
            .context("with unaligned buffers")?;
    }
    Ok(())
}
