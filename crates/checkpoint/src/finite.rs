//! Weights that hold a NaN or an infinity are of no use, so they are neither saved nor loaded.

/// With the name of the tensor.
#[derive(Debug, thiserror::Error)]
#[error("tensor {0} is not finite: it holds NaN or infinity")]
pub struct NotFinite(pub String);

pub fn check_finite(name: &str, values: &[f32]) -> Result<(), NotFinite> {
    // Unlike `all`, a loop with no early exit is vectorised.
    let is_finite = values.iter().fold(true, |so_far, value| so_far & value.is_finite());
    if is_finite { Ok(()) } else { Err(NotFinite(name.into())) }
}
