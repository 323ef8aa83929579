//! Views of a job that are made from its folder alone: the page, the report, Prometheus's metrics,
//! the status and the logs. They share nothing with the coordinator's loop, and work as well after
//! the job.

mod evaluations;
mod exporter;
mod history;
mod log_reader;
mod logs;
mod page;
mod report;
mod server;
mod settings;
mod status;
mod steps;
mod timeline;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use anyhow::Result;
use coord_job::OrRefuse;
use coord_mirror::folder_to_read;
use coord_telemetry::output::ignore_broken_pipe;

pub use logs::LogView;
pub use report::write_report;
pub use server::serve;

pub fn print_status(output_dir: &Path, as_json: bool) -> Result<()> {
    let status = coord_folder::status::read(&folder_to_read(output_dir).or_refuse()?)?;
    print(&if as_json {
        serde_json::to_string(&status)? + "\n"
    } else {
        status::describe(&status, coord_telemetry::unix_time())?
    })
}

pub fn print_logs(output_dir: &Path, view: &LogView) -> Result<()> {
    ignore_broken_pipe(logs::show(output_dir, view, &mut BufWriter::new(io::stdout())))
}

fn print(text: &str) -> Result<()> {
    Ok(coord_telemetry::output::Stdout.write_all(text.as_bytes())?)
}
