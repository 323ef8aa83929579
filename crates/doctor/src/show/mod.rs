//! A report as text: the table, and then the verdicts.

mod rows;

use std::fmt::{self, Display, Formatter};

use coord_job::counted;

use crate::network::Bandwidth;
use crate::report::Report;
use crate::verdict::Level;
use crate::wording::{one_line, size};

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for host in &self.hosts {
            writeln!(out, "{}", one_line(&host.host))?;
            for (label, value) in rows::of(host) {
                writeln!(out, "  {label:<21} {}", one_line(&value))?;
            }
            writeln!(out)?;
        }
        if let Some(bandwidth) = &self.all_reduce {
            writeln!(out, "{}\n", all_reduce(bandwidth))?;
        }
        for verdict in &self.verdicts {
            let level = format!("{:?}", verdict.level).to_lowercase();
            writeln!(out, "{level}: {}", verdict.headline())?;
            if let Some(fix) = &verdict.fix {
                writeln!(out, "  fix: {}", one_line(fix))?;
            }
            if let Some(command) = &verdict.command {
                writeln!(out, "    {}", one_line(command))?;
            }
        }
        let tally = |level, noun| match self.count(level) {
            0 => format!("no {noun}s"),
            count => counted(count, noun),
        };
        writeln!(out, "{}, {}", tally(Level::Problem, "problem"), tally(Level::Warning, "warning"))
    }
}

fn all_reduce(bandwidth: &Bandwidth) -> String {
    format!(
        "all-reduce between {}: {} in {:.1} ms, {:.0} MB/s, or {:.2} Gbit/s on each link",
        counted(bandwidth.hosts.len(), "host"),
        size(bandwidth.bytes),
        bandwidth.seconds * 1e3,
        bandwidth.bytes_per_second / 1e6,
        bandwidth.link_bytes_per_second * 8.0 / 1e9,
    )
}
