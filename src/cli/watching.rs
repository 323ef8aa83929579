//! The commands that look at a job: `status`, `logs` and `report`, and the flag for its live page.

use std::fmt::Write as _;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use coord_config::flags::{PageFlags, PageListen};
use coord_coordinator::folder::JobFolder;
use coord_coordinator::folder::status::{self, RankStatus, Status};
use coord_coordinator::mirror::folder_to_read;
use coord_coordinator::watching::{self, LogView};
use coord_job::{OrRefuse, counted, refuse};
use coord_store::Url;
use coord_telemetry::printable;

const REPORT_FILE: &str = "report.html";

/// A job does not fail for want of a page that nobody asked for.
pub fn serve_page(flags: &PageFlags, folder: &mut JobFolder) -> Result<()> {
    let served = match flags.page_listen {
        Some(PageListen::Off) => return Ok(()),
        Some(PageListen::At(listen)) => folder.serve_page(Some(listen)),
        None => folder.serve_page(None),
    };
    match served {
        Ok(()) => {}
        Err(error) if flags.page_listen.is_none() => tracing::warn!("{error:#}"),
        Err(error) => refuse!("{error:#}. Give --page_listen another address or port, or off"),
    }
    Ok(())
}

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
    dir: PathBuf,
    /// Where to write the page; - is standard output [default: DIR/report.html]
    #[arg(long, short, alias = "output", value_name = "FILE")]
    output_file: Option<PathBuf>,
}

pub fn logs(LogsFlags { dir, rank, follow, timestamps }: LogsFlags) -> Result<()> {
    let (locate, view) =
        (|| folder_to_read(&dir).or_refuse(), LogView { rank, follow, timestamps });
    unless_reader_left(watching::show_logs(locate, &view, &mut BufWriter::new(io::stdout())))
}

pub fn report(ReportFlags { dir, output_file }: ReportFlags) -> Result<()> {
    let page = watching::report(&folder_to_read(&dir).or_refuse()?)?;
    let dir = if Url::is_one(&dir) { PathBuf::new() } else { dir };
    let path = output_file.unwrap_or_else(|| dir.join(REPORT_FILE));
    if path == Path::new("-") {
        return print(&page);
    }
    if path.is_file() && !watching::is_report(&path) {
        refuse!("{} is not a report, so it stays. Name another --output_file", path.display());
    }
    std::fs::write(&path, page)
        .with_context(|| format!("cannot write {}. Name another --output_file", path.display()))
        .or_refuse()?;
    print(&format!("{}\n", path.display()))
}

pub fn status(folder: &Path, json: bool) -> Result<()> {
    let status = status::read(&folder_to_read(folder).or_refuse()?)?;
    print(&if json { serde_json::to_string(&status)? + "\n" } else { describe(&status)? })
}

fn print(text: &str) -> Result<()> {
    unless_reader_left(io::stdout().write_all(text.as_bytes()).map_err(Into::into))
}

/// `coord logs | head` is no failure.
fn unless_reader_left(result: Result<()>) -> Result<()> {
    let has_left = |error: &io::Error| error.kind() == io::ErrorKind::BrokenPipe;
    result.or_else(
        |error| if error.downcast_ref().is_some_and(has_left) { Ok(()) } else { Err(error) },
    )
}

fn describe(status: &Status) -> Result<String> {
    let mut text = status.state.to_string();
    match status.restarts {
        Some(restarts @ 1..) => write!(text, " after {}", counted(restarts, "restart"))?,
        None if status.last_step > 0 || status.ranks.is_empty() => {
            write!(text, " at step {}", status.step)?;
        }
        _ => {}
    }
    if let Some(loss) = status.loss {
        write!(text, " of {}, loss {loss:.4}", status.last_step)?;
    }
    if let Some(why) = status.error.as_ref().or(status.waiting_for.as_ref()) {
        write!(text, ": {}", why.lines().map(printable).collect::<Vec<_>>().join("\n"))?;
    }
    text.push('\n');
    text += &table(status.ranks.iter().map(row).collect());
    for idle in &status.idle_hosts {
        let why = if idle.is_reachable { "has no rank" } else { "does not answer" };
        writeln!(text, "{} {why}", printable(&idle.host))?;
    }
    if let Some(page) = &status.page {
        writeln!(text, "watch it at {}", printable(page))?;
    }
    Ok(text)
}

fn row(rank: &RankStatus) -> [String; 7] {
    let machine = rank.machine.as_ref().filter(|name| !name.is_empty() && **name != rank.host);
    let cells = [
        format!("rank {}", rank.rank),
        rank.host.clone(),
        machine.map_or(String::new(), |name| format!("({name})")),
        format!("pid {}", rank.pid.map_or("-".into(), |pid| pid.to_string())),
        rank.device.clone(),
        rank.step_seconds.map_or(String::new(), |it| format!("{:.1} ms/step", it * 1e3)),
        if rank.straggler { "STRAGGLER".into() } else { String::new() },
    ];
    cells.map(|cell| printable(&cell))
}

/// A column with nothing in it takes no room.
fn table<const COLUMNS: usize>(rows: Vec<[String; COLUMNS]>) -> String {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    let widths: [usize; COLUMNS] = std::array::from_fn(|column| width(column).unwrap_or(0));
    let line = |row: &[String; COLUMNS]| {
        let cells = row.iter().zip(widths).filter(|&(_, width)| width > 0);
        let pad = |(cell, width): (&String, usize)| {
            cell.clone() + &" ".repeat(width + 2 - cell.chars().count())
        };
        cells.map(pad).collect::<String>().trim_end().to_owned() + "\n"
    };
    rows.iter().map(line).collect()
}
