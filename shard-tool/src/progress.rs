//! Progress bars, which are drawn only when standard error is a terminal.

use std::path::PathBuf;

use coord_corpus::Progress;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Runs `work`, which reports `total` units of progress in all.
pub fn with_bar<T>(task: &'static str, total: u64, work: impl FnOnce(Progress<'_>) -> T) -> T {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}%, {eta} left")
        .expect("the template is well formed");
    let bar = ProgressBar::new(total)
        .with_style(style)
        .with_message(task)
        .with_finish(ProgressFinish::AndClear);
    work(&|done| bar.inc(done))
}

pub fn total_bytes(paths: &[PathBuf]) -> u64 {
    paths.iter().filter_map(|path| path.metadata().ok()).map(|metadata| metadata.len()).sum()
}
