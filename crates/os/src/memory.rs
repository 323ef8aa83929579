//! How much memory this process could ever have.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The machine's memory or its control group's limit, and the swap space. `None` if the system
/// does not tell.
pub fn limit() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let of_group = sysinfo::get_current_pid().ok().and_then(|pid| {
        let own = ProcessesToUpdate::Some(&[pid]);
        system.refresh_processes_specifics(own, false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    let memory = of_group.map_or(system.total_memory(), |limits| limits.total_memory);
    (memory > 0).then(|| memory + system.total_swap())
}
