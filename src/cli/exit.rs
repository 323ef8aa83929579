//! Logging and exit statuses, the same for all three programs.

use std::fmt;
use std::process::ExitCode;

use coord_job::Refusal;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

/// Runs a program: 0 when it is done, 2 for a [`Refusal`], 1 for any other error.
pub fn run(program: impl FnOnce() -> anyhow::Result<()>) -> ExitCode {
    // A program that embeds ours may have set up its own logging, which then stays.
    let _ = tracing_subscriber::fmt()
        .with_max_level(Level::INFO)
        .log_internal_errors(false)
        .with_writer(std::io::stderr)
        .event_format(PlainLines)
        .try_init();
    match program() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            tracing::error!("{error:#}");
            ExitCode::from(if error.is::<Refusal>() { 2 } else { 1 })
        }
    }
}

/// One plain line for each event, with a prefix on warnings only. An error is the last line.
struct PlainLines;

impl<S, N> FormatEvent<S, N> for PlainLines
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        context: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        if *event.metadata().level() == Level::WARN {
            line.write_str("warning: ")?;
        }
        context.format_fields(line.by_ref(), event)?;
        writeln!(line)
    }
}
