//! Mistakes that are found before any work starts.

/// An error that was met before starting, with nothing lost. Programs exit with status 2 for it.
/// Its message names the file, host or flag, and the fix.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub String);

pub trait OrRefuse<T> {
    /// Makes any error a [`Refusal`].
    fn or_refuse(self) -> anyhow::Result<T>;
}

impl<T> OrRefuse<T> for anyhow::Result<T> {
    fn or_refuse(self) -> Self {
        self.map_err(|error| Refusal(format!("{error:#}")).into())
    }
}

/// Returns a [`Refusal`], as `anyhow::bail!` returns an error.
#[macro_export]
macro_rules! refuse {
    ($($message:tt)*) => {
        return Err($crate::Refusal(format!($($message)*)).into())
    };
}
