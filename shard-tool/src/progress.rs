//! Progress bars, which are drawn only when standard error is a terminal.

use std::path::PathBuf;

use coord_corpus::Progress;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Runs `work`, which reports `total` units of progress in all, or an unknown number if 0.
pub fn with_bar<T>(task: &'static str, total: u64, work: impl FnOnce(Progress<'_>) -> T) -> T {
    let template =
        if total > 0 { "{msg} {wide_bar} {percent}%, {eta} left" } else { "{msg} {decimal_bytes}" };
    let style = ProgressStyle::with_template(template).expect("the template is well formed");
    let bar = ProgressBar::new(total)
        .with_style(style)
        .with_message(task)
        .with_finish(ProgressFinish::AndClear);
    work(&|done| bar.inc(done))
}

pub fn total_bytes(paths: &[PathBuf]) -> u64 {
    paths.iter().filter_map(|path| path.metadata().ok()).map(|metadata| metadata.len()).sum()
}
