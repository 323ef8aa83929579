//! When two runs of a case count as equal.

use anyhow::{Result, ensure};
use coord_job::Precision;

use crate::case::formats::rounding_error;
use crate::case::{Expect, Observed};

/// Compares a backend's buffers with the reference's, as each buffer asks.
pub fn agree(
    expected: &[Observed],
    found: &[Observed],
    tolerance: f64,
    precision: Precision,
) -> Result<()> {
    let allowed = |roundings: f64| tolerance + roundings * rounding_error(precision);
    expected.iter().zip(found).try_for_each(|(expected, found)| {
        let whole = expected.values.len();
        let (times, width) = match expected.expect {
            Expect::Exact => return each(expected, found, |_, left, right| same_bits(left, right)),
            Expect::Close => return close(expected, found, tolerance, whole),
            Expect::Rounded(times) => (times, whole),
            Expect::RoundedByRow { times, width } => (times, width),
            Expect::Scratch => return Ok(()),
        };
        close(expected, found, allowed(times.into()), width)?;
        // Errors of rounding seldom line up, so the buffer as a whole is far closer.
        close_overall(expected, found, allowed(1.0 + f64::from(times) / 8.0))
    })
}

pub fn identical(first: &[Observed], second: &[Observed]) -> Result<()> {
    let same = |_, left, right| same_bits(left, right);
    first.iter().zip(second).try_for_each(|(first, second)| each(first, second, same))
}

/// Devices differ in the bits that they give a NaN.
fn same_bits(expected: f32, found: f32) -> bool {
    expected.to_bits() == found.to_bits() || (expected.is_nan() && found.is_nan())
}

/// The error of a sum follows the size of its terms, not of the result, so an element is allowed
/// an error relative to itself plus the root mean square of its buffer, or of its row of `width` if
/// that is more.
fn close(expected: &Observed, found: &Observed, tolerance: f64, width: usize) -> Result<()> {
    let rows: Vec<_> = expected.values.chunks(width.max(1)).map(mean_square).collect();
    let of_buffer = rows.iter().sum::<f64>() / rows.len() as f64;
    let typical: Vec<_> = rows.into_iter().map(|of_row| of_row.max(of_buffer).sqrt()).collect();
    each(expected, found, |index, expected, found| {
        if !expected.is_finite() {
            return !found.is_finite();
        }
        let expected = f64::from(expected);
        (expected - f64::from(found)).abs() <= tolerance * (expected.abs() + typical[index / width])
    })
}

fn mean_square(values: &[f32]) -> f64 {
    let finite = values.iter().filter(|value| value.is_finite());
    finite.map(|&value| f64::from(value).powi(2)).sum::<f64>() / values.len() as f64
}

fn close_overall(expected: &Observed, found: &Observed, tolerance: f64) -> Result<()> {
    let mut size = 0.0;
    let mut error = 0.0;
    for (&expected, &found) in expected.values.iter().zip(&found.values) {
        if expected.is_finite() {
            size += f64::from(expected).powi(2);
            error += f64::from(expected - found).powi(2);
        }
    }
    let name = expected.name;
    let [size, error] = [size, error].map(f64::sqrt);
    ensure!(error <= tolerance * size, "{name} is off by {:.1e} of its norm", error / size);
    Ok(())
}

fn each(
    expected: &Observed,
    found: &Observed,
    matches: impl Fn(usize, f32, f32) -> bool,
) -> Result<()> {
    let name = expected.name;
    for (index, (&expected, &found)) in expected.values.iter().zip(&found.values).enumerate() {
        ensure!(matches(index, expected, found), "{name}[{index}] is {found:?}, not {expected:?}");
    }
    Ok(())
}
