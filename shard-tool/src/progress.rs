//! Progress: a bar on a terminal, and in a log a line now and then.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use coord_corpus::Progress;
use indicatif::{DecimalBytes, ProgressFinish, ProgressStyle};

const LINE_INTERVAL: Duration = Duration::from_secs(10);

/// Runs `work`, which reports `total` units of progress in all, or an unknown number if 0.
pub fn with_bar<T>(task: &'static str, total: u64, work: impl FnOnce(Progress<'_>) -> T) -> T {
    if !coord_telemetry::logging::shows_bars() {
        return with_lines(task, total, work);
    }
    let template =
        if total > 0 { "{msg} {wide_bar} {percent}%, {eta} left" } else { "{msg} {decimal_bytes}" };
    let style = ProgressStyle::with_template(template).expect("the template is well formed");
    let bar = coord_telemetry::bar::new(total)
        .with_style(style)
        .with_message(task)
        .with_finish(ProgressFinish::AndClear);
    work(&|done| bar.inc(done))
}

fn with_lines<T>(task: &'static str, total: u64, work: impl FnOnce(Progress<'_>) -> T) -> T {
    let done = &AtomicU64::new(0);
    std::thread::scope(|scope| {
        let (_working, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(LINE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                let done = done.load(Ordering::Relaxed);
                match (100 * done).checked_div(total) {
                    Some(percent) => tracing::info!(task, percent, "{task}: {percent}%"),
                    None => tracing::info!(task, bytes = done, "{task}: {}", DecimalBytes(done)),
                }
            }
        });
        work(&|more| _ = done.fetch_add(more, Ordering::Relaxed))
    })
}
