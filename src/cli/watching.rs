//! The flags of `coord logs` and `coord report`.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use coord_dashboard::LogView;

#[derive(Args)]
pub struct LogsFlags {
    /// The job's --output_dir
    dir: PathBuf,
    /// Show only this rank's lines
    #[arg(long, value_name = "N")]
    rank: Option<u32>,
    /// Keep showing new lines until the job ends
    #[arg(long, short)]
    follow: bool,
    /// Begin each line with its time
    #[arg(long, short)]
    timestamps: bool,
}

#[derive(Args)]
pub struct ReportFlags {
    /// The job's --output_dir
    pub dir: PathBuf,
    /// Where to write the page; - is standard output [default: DIR/report.html]
    #[arg(long, short, alias = "output", value_name = "FILE")]
    pub output_file: Option<PathBuf>,
}

pub fn logs(LogsFlags { dir, rank, follow, timestamps }: LogsFlags) -> Result<()> {
    coord_dashboard::print_logs(&dir, &LogView { rank, follow, timestamps })
}
