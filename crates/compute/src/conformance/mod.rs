//! Holds any backend to the [`Reference`]. A case is run on both with the same data, and then
//! every buffer that it made is compared, inputs and surrounding memory included.

mod cases;
mod compare;
mod suite;
#[cfg(test)]
mod tests;
mod trial;

use anyhow::{Context, Result};

use crate::Backend;
use crate::reference::Reference;
use cases::Case;
use trial::{Placement, Trial};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Depth {
    /// Every operation and variant once, on tiny shapes: the check before a job's first step.
    Quick,
    /// Also edge cases, larger shapes, unaligned buffers and a second run for the same bits.
    Full,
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
    let (limits, cases) = suite::at(depth);
    if let Err(error) = backend.reserve(&limits) {
        return vec![Outcome { case: format!("reserve {limits:?}"), result: Err(error) }];
    }
    let outcome = |case: Case| Outcome { result: run_case(backend, &case, depth), case: case.name };
    cases.into_iter().map(outcome).collect()
}

/// As [`run`], but fails with the first case that does.
pub fn check(backend: &mut dyn Backend, depth: Depth) -> Result<()> {
    let outcomes = run(backend, depth);
    let (cases, failures) = (outcomes.len(), outcomes.iter().filter(|o| o.result.is_err()).count());
    outcomes.into_iter().try_for_each(|Outcome { case, result }| {
        result.with_context(|| {
            let backend = backend.description();
            format!("{backend} fails {failures} of {cases} checks of its operations, first {case}")
        })
    })
}

fn run_case(backend: &mut dyn Backend, case: &Case, depth: Depth) -> Result<()> {
    let expected = Trial::run(&mut Reference::default(), Placement::Aligned, case)?;
    let first = Trial::run(backend, Placement::Aligned, case)?;
    compare::agree(&expected, &first, case.tolerance)?;
    if depth == Depth::Full {
        let second = Trial::run(backend, Placement::Aligned, case)?;
        compare::identical(&first, &second).context("a second run gives other bits")?;
        Trial::run(backend, Placement::Unaligned, case)
            .and_then(|unaligned| compare::agree(&expected, &unaligned, case.tolerance))
            .context("with unaligned buffers")?;
    }
    Ok(())
}
