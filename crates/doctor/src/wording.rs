//! Hosts, sizes and processes in the doctor's sentences.

use crate::Version;
use crate::facts::{Card, Process};

/// Of a longer list of hosts, only the number is given.
const HOSTS_NAMED: usize = 8;

/// Any user of a host can name a process, and must not write to our terminal that way.
pub fn one_line(text: &str) -> String {
    coord_telemetry::printable(&text.replace(['\n', '\t'], " "))
}

pub fn some_of(hosts: &[impl AsRef<str>]) -> String {
    coord_job::first_few(hosts.iter().map(AsRef::as_ref), HOSTS_NAMED)
}

pub fn size(bytes: u64) -> String {
    match bytes {
        ..0x10_0000 => format!("{} KiB", bytes >> 10),
        0x10_0000..0x4000_0000 => format!("{} MiB", bytes >> 20),
        _ => format!("{:.1} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}

pub fn card_in_words(card: &Card, capability: &Version) -> String {
    format!("the {} (compute capability {capability})", card.name)
}

pub fn process_in_words(process: &Process) -> String {
    let details =
        [Some(format!("pid {}", process.pid)), process.user.clone(), process.used_bytes.map(size)];
    format!("{} ({})", process.name, Vec::from_iter(details.into_iter().flatten()).join(", "))
}
