//! Exit statuses, the same for all three programs.

use std::process::ExitCode;

use anyhow::Result;
use coord_job::Refusal;
use coord_os::signals::{SignalKind, signal};
use coord_telemetry::output;

/// Runs a program: 0 when it is done, 2 for a [`Refusal`], 1 for any other error, which is then the
/// last line of the log.
pub fn run(program: impl FnOnce() -> Result<()>) -> ExitCode {
    coord_telemetry::logging::start();
    let result = program().and_then(|()| {
        await_output();
        let failure = output::take_failure().map(anyhow::Error::new);
        failure.map_or(Ok(()), |error| Err(error.context("cannot write to standard output")))
    });
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            await_output();
            ExitCode::from(if error.is::<Refusal>() { 2 } else { 1 })
        }
    }
}

/// The program holds no lock by now, and its work is done. So a signal only ends the wait for its
/// reader, and leaves the exit status as it is.
fn await_output() {
    if output::is_drained() {
        return;
    }
    let _ = coord_os::runtime::block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        tokio::select! {
            _ = tokio::task::spawn_blocking(output::drain) => {}
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        Ok(())
    });
}
