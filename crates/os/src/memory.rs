//! How much memory this process could have, and files that lie in it.

use sysinfo::{CGroupLimits, ProcessRefreshKind, ProcessesToUpdate, System};

pub use crate::system::memory::MemoryFile;

/// The machine's memory or its control group's limit, and the swap space. `None` if the system
/// does not tell.
pub fn limit() -> Option<u64> {
    let (system, group) = look()?;
    let memory = group.map_or(system.total_memory(), |limits| limits.total_memory);
    (memory > 0).then(|| memory + system.total_swap())
}

/// What it could take now, with a twentieth of all memory left over and no swapping. It has
/// `in_files` bytes in [`MemoryFile`]s, which a control group's figure for its processes leaves out.
pub fn spare(in_files: u64) -> Option<u64> {
    let (system, group) = look()?;
    let beyond = |free: u64, total: u64| free.saturating_sub(total / 20);
    let of_group = group.map_or(u64::MAX, |it| {
        beyond(it.total_memory.saturating_sub(it.rss + in_files), it.total_memory)
    });
    let total = system.total_memory();
    (total > 0).then(|| beyond(system.available_memory(), total).min(of_group))
}

fn look() -> Option<(System, Option<CGroupLimits>)> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let group = sysinfo::get_current_pid().ok().and_then(|pid| {
        let own = ProcessesToUpdate::Some(&[pid]);
        system.refresh_processes_specifics(own, false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    Some((system, group))
}
