//! Holds any backend to the [`Reference`]. A case is run on both with the same data, and then
//! every buffer that it made is compared, inputs and surrounding memory included.

pub mod compare;
mod exact;
pub mod layers;
mod suite;

use anyhow::{Context, Result};

pub use crate::case::Depth;
use crate::case::{Case, Observed, Placement, Trial};
use crate::reference::Reference;
use crate::{Backend, Limits};

#[derive(Debug)]
pub struct Outcome {
    /// The operation, then its shape and variant.
    pub case: String,
    pub result: Result<()>,
}

/// Opens the backend whose results count as right.
pub type Oracle = fn() -> Result<Box<dyn Backend>>;

pub const REFERENCE: Oracle = || Ok(Box::new(Reference::default()));

/// Runs every case, going on past failures. It calls [`Backend::reserve`] with limits of its own,
/// so a model must reserve after it, not before.
pub fn run(backend: &mut dyn Backend, depth: Depth) -> Vec<Outcome> {
    run_against(REFERENCE, backend, depth, |_| true, &mut |_| {})
}

/// What [`run_against`] tells as it happens, so that a hang or a crash can be traced to its case.
pub enum Progress<'a> {
    Started(&'a str),
    Ended(&'a Outcome),
}

/// As [`run`], but fails with the first case that does.
pub fn check(backend: &mut dyn Backend, depth: Depth) -> Result<()> {
    first_failure(run(backend, depth), backend)
}

/// The quick check, of the cases whose names are `chosen`.
pub fn check_some(backend: &mut dyn Backend, chosen: fn(&str) -> bool) -> Result<()> {
    first_failure(run_against(REFERENCE, backend, Depth::Quick, chosen, &mut |_| {}), backend)
}

/// As [`run`], for the cases whose names are `chosen`, and telling of each. [`Depth::Production`]
/// needs a faster `oracle` than the reference, which would take hours.
pub fn run_against(
    oracle: Oracle,
    backend: &mut dyn Backend,
    depth: Depth,
    chosen: fn(&str) -> bool,
    report: &mut dyn FnMut(Progress<'_>),
) -> Vec<Outcome> {
    let (limits, cases) = suite::at(depth, backend.precision());
    let mut oracle = match backend.reserve(&limits).and_then(|()| reserved(oracle, &limits)) {
        Ok(oracle) => oracle,
        Err(error) => {
            let outcome = Outcome { case: format!("reserve {limits:?}"), result: Err(error) };
            report(Progress::Ended(&outcome));
            return vec![outcome];
        }
    };
    let mut outcomes = Vec::new();
    let mut run = |case: &str, body: &mut dyn FnMut() -> Result<()>| {
        if chosen(case) {
            report(Progress::Started(case));
            let outcome = Outcome { case: case.into(), result: body() };
            report(Progress::Ended(&outcome));
            outcomes.push(outcome);
        }
    };
    for case in cases {
        run(&case.name, &mut || run_case(&mut *oracle, backend, &case, depth));
    }
    for layer in suite::large_layers(depth) {
        run(&format!("linear {} exactly", layer.describe()), &mut || exact::linear(backend, layer));
    }
    outcomes
}

fn reserved(oracle: Oracle, limits: &Limits) -> Result<Box<dyn Backend>> {
    let mut oracle = oracle()?;
    oracle.reserve(limits).map(|()| oracle)
}

fn first_failure(outcomes: Vec<Outcome>, backend: &dyn Backend) -> Result<()> {
    let cases = outcomes.len();
    let failures = outcomes.iter().filter(|o| o.result.is_err()).count();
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
