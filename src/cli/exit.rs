//! Exit statuses, the same for all three programs.

use std::process::ExitCode;

use coord_job::Refusal;

/// Runs a program: 0 when it is done, 2 for a [`Refusal`], 1 for any other error, which is then the
/// last line of the log.
pub fn run(program: impl FnOnce() -> anyhow::Result<()>) -> ExitCode {
    coord_telemetry::logging::start();
    match program() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::from(if error.is::<Refusal>() { 2 } else { 1 })
        }
    }
}
