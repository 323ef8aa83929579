//! Views of a job that are made from its folder alone: the page, the report, Prometheus's metrics,
//! the status and the logs. They share nothing with the coordinator's loop, and work as well after
//! the job.

mod exporter;
mod history;
mod logs;
mod page;
mod series;
mod server;
mod status;
mod timeline;

use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use coord_job::{OrRefuse, refuse};
use coord_mirror::folder_to_read;
use coord_store::Url;
use coord_telemetry::output::ignore_broken_pipe;

use history::History;
pub use logs::LogView;
pub use server::serve;

const REPORT_FILE: &str = "report.html";

pub fn print_status(output_dir: &Path, as_json: bool) -> Result<()> {
    let status = coord_folder::status::read(&folder_to_read(output_dir).or_refuse()?)?;
    print(&if as_json {
        serde_json::to_string(&status)? + "\n"
    } else {
        status::describe(&status)?
    })
}

pub fn print_logs(output_dir: &Path, view: &LogView) -> Result<()> {
    ignore_broken_pipe(logs::show(output_dir, view, &mut BufWriter::new(io::stdout())))
}

/// One HTML file that needs nothing else. A `file` of `-` is standard output.
pub fn write_report(output_dir: &Path, file: Option<PathBuf>) -> Result<()> {
    let mut history = History::new(&folder_to_read(output_dir).or_refuse()?);
    let view = history.view().or_refuse()?;
    view.damage.iter().for_each(|damage| tracing::warn!("{damage}"));
    let page = page::render(&view, page::Mode::Report)?.body;
    let folder = if Url::is_one(output_dir) { Path::new("") } else { output_dir };
    let path = file.unwrap_or_else(|| folder.join(REPORT_FILE));
    if path == Path::new("-") {
        return print(&page);
    }
    if path.is_file() && !page::is_report(&path) {
        refuse!("{} is not a report, so it stays. Name another --output_file", path.display());
    }
    std::fs::write(&path, page)
        .with_context(|| format!("cannot write {}. Name another --output_file", path.display()))
        .or_refuse()?;
    print(&format!("{}\n", path.display()))
}

fn print(text: &str) -> Result<()> {
    Ok(coord_telemetry::output::Stdout.write_all(text.as_bytes())?)
}
