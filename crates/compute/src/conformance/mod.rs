//! Holds any backend to the [`Reference`]. A case is run on both with the same data, and then
//! every buffer that it made is compared, inputs and surrounding memory included.

pub mod cases;
pub mod compare;
mod exact;
mod formats;
pub mod layers;
mod production;
mod suite;
pub mod trial;

use anyhow::{Context, Result};

use crate::Backend;
use crate::reference::Reference;
use cases::Case;
use trial::{Observed, Placement, Trial};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Every operation and variant once, on tiny shapes: the check before a job's first step.
    Quick,
    /// Also edge cases, larger shapes, unaligned buffers and a second run for the same bits.
    Full,
    /// The shapes of real jobs, for real GPUs. The reference would take hours, so give
    /// [`run_against`] the CPU backend.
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
    run_against(&mut Reference::default(), backend, depth, &mut |_| {})
}

/// What [`run_against`] tells as it happens, so that a hang or a crash can be traced to its case.
pub enum Progress<'a> {
    Started(&'a str),
    Ended(&'a Outcome),
}

/// As [`run`], with `oracle` in place of the reference. It tells of each case.
pub fn run_against(
    oracle: &mut dyn Backend,
    backend: &mut dyn Backend,
    depth: Depth,
    report: &mut dyn FnMut(Progress<'_>),
) -> Vec<Outcome> {
    run_chosen(oracle, backend, depth, |_| true, report)
}

/// As [`run`], but fails with the first case that does.
pub fn check(backend: &mut dyn Backend, depth: Depth) -> Result<()> {
    first_failure(run(backend, depth), backend)
}

/// The quick check, of the cases whose names start with one of `operations`.
pub fn check_some(backend: &mut dyn Backend, operations: &[&str]) -> Result<()> {
    let chosen = |case: &Case| operations.iter().any(|name| case.name.starts_with(name));
    let reference = &mut Reference::default();
    first_failure(run_chosen(reference, backend, Depth::Quick, chosen, &mut |_| {}), backend)
}

fn run_chosen(
    oracle: &mut dyn Backend,
    backend: &mut dyn Backend,
    depth: Depth,
    chosen: impl FnMut(&Case) -> bool,
    report: &mut dyn FnMut(Progress<'_>),
) -> Vec<Outcome> {
    let (limits, cases) = suite::at(depth, backend.precision());
    if let Err(error) = backend.reserve(&limits).and_then(|()| oracle.reserve(&limits)) {
        let outcome = Outcome { case: format!("reserve {limits:?}"), result: Err(error) };
        report(Progress::Ended(&outcome));
        return vec![outcome];
    }
    let outcome = |case: Case| {
        report(Progress::Started(&case.name));
        let result = run_case(oracle, backend, &case, depth);
        let outcome = Outcome { case: case.name, result };
        report(Progress::Ended(&outcome));
        outcome
    };
    cases.into_iter().filter(chosen).map(outcome).collect()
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
    oracle: &mut dyn Backend,
    backend: &mut dyn Backend,
    case: &Case,
    depth: Depth,
) -> Result<()> {
    let precision = backend.precision();
    let expected = Trial::run_for(precision, oracle, Placement::Aligned, case)?;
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
