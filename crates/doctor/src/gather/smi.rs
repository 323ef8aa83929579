//! What `nvidia-smi` says.

use std::path::Path;

use super::Prober;
use crate::Version;
use crate::facts::{Card, Driver, Failure, Process};

const FORMAT: &str = "--format=csv,noheader,nounits";
/// The name comes last, since it may hold a comma.
const CARDS: &str = "--query-gpu=uuid,driver_version,memory.total,memory.used,name";
/// By itself, since older drivers refuse the whole of a query that has it.
const CAPABILITIES: &str = "--query-gpu=uuid,compute_cap";
const PROCESSES: &str = "--query-compute-apps=gpu_uuid,pid,used_memory,process_name";

pub async fn ask(prober: &impl Prober, program: &Path) -> Result<(Driver, Vec<Card>), Failure> {
    let (banner, cards, capabilities, processes) = tokio::join!(
        prober.run(program, &[]),
        prober.run(program, &[CARDS, FORMAT]),
        prober.run(program, &[CAPABILITIES, FORMAT]),
        prober.run(program, &[PROCESSES, FORMAT]),
    );
    let listed = cards?;
    let banner = banner.unwrap_or_default();
    let capabilities = capabilities.unwrap_or_default();
    let card = |[uuid, _, total, used, name]: [&str; 5]| Card {
        uuid: uuid.into(),
        name: name.into(),
        memory_bytes: mebibytes(total),
        used_bytes: mebibytes(used),
        compute_capability: rows(&capabilities)
            .find(|[of, _]| *of == uuid)
            .and_then(|[_, capability]| Version::parse(capability)),
        processes: processes.as_ref().ok().map(|text| processes_on(uuid, text)),
    };
    // Under WSL2 the number after `NVIDIA-SMI` is not the driver's.
    let version = rows::<5>(&listed).find_map(|row| Version::parse(row[1]));
    let version = version.or_else(|| Version::after("Driver Version:", &banner));
    let driver = Driver { version, cuda: Version::after("CUDA Version:", &banner), file: None };
    Ok((driver, rows(&listed).map(card).collect()))
}

/// Warnings may stand between the rows.
fn rows<const N: usize>(text: &str) -> impl Iterator<Item = [&str; N]> {
    let rows = text.lines().filter(|line| line.starts_with("GPU-"));
    rows.filter_map(|row| row.splitn(N, ',').map(str::trim).collect::<Vec<_>>().try_into().ok())
}

fn processes_on(card: &str, text: &str) -> Vec<Process> {
    let process = |[_, pid, used, name]: [&str; 4]| {
        let pid = pid.parse().ok()?;
        Some(Process { pid, name: name.into(), user: None, used_bytes: mebibytes(used) })
    };
    rows(text).filter(|row| row[0] == card).filter_map(process).collect()
}

/// `None` for `[N/A]` and the like.
fn mebibytes(field: &str) -> Option<u64> {
    field.parse::<u64>().ok()?.checked_mul(1 << 20)
}
