//! A report as text: the table, and then the verdicts.

mod rows;

use std::fmt::{self, Display, Formatter};

use crate::facts::Process;
use crate::network::Bandwidth;
use crate::report::{Level, Report, Verdict};

/// Of a longer list of hosts, only the number is given.
const HOSTS_NAMED: usize = 8;

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        for host in &self.hosts {
            writeln!(out, "{}", printable(&host.host))?;
            for (label, value) in rows::of(host) {
                writeln!(out, "  {label:<21} {}", printable(&value))?;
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
                writeln!(out, "  fix: {}", printable(fix))?;
            }
            if let Some(command) = &verdict.command {
                writeln!(out, "    {}", printable(command))?;
            }
        }
        let [problems, warnings] = [(Level::Problem, "problem"), (Level::Warning, "warning")]
            .map(|(level, noun)| counted(self.count(level), noun));
        writeln!(out, "{problems}, {warnings}")
    }
}

impl Verdict {
    fn headline(&self) -> String {
        let colon = if self.hosts.is_empty() { "" } else { ": " };
        printable(&format!("{}{colon}{}", some_of(&self.hosts), self.message))
    }
}

/// On one line, for a log.
impl Display for Verdict {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.write_str(&self.headline())?;
        self.fix.iter().try_for_each(|fix| write!(out, ". {}", printable(fix)))?;
        self.command.iter().try_for_each(|command| write!(out, ": `{}`", printable(command)))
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

/// Any user of a host can name a process, and must not write to our terminal that way.
fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn counted(count: usize, noun: &str) -> String {
    match count {
        0 => format!("no {noun}s"),
        1 => format!("1 {noun}"),
        _ => format!("{count} {noun}s"),
    }
}

pub fn some_of(hosts: &[impl AsRef<str>]) -> String {
    let named: Vec<_> = hosts.iter().take(HOSTS_NAMED).map(AsRef::as_ref).collect();
    match hosts.len() - named.len() {
        0 => named.join(", "),
        more => format!("{} and {more} more", named.join(", ")),
    }
}

pub fn size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes >> 10),
        0x10_0000..0x4000_0000 => format!("{} MiB", bytes >> 20),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

pub fn process_in_words(process: &Process) -> String {
    let details =
        [Some(format!("pid {}", process.pid)), process.user.clone(), process.used_bytes.map(size)];
    format!("{} ({})", process.name, Vec::from_iter(details.into_iter().flatten()).join(", "))
}
