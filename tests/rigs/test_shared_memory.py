"""Ranks on one host, whose links run through shared memory."""

import os
import signal
from pathlib import Path

from live_job import wait_until


def shared_links(pid):
    """The inodes of the ring's memory that a process maps."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {line.split()[4] for line in lines if "/memfd:coord-ring" in line}


def test_ranks_share_memory_that_has_no_name_and_needs_no_dev_shm(job, namespace):
    machine = namespace("--mount")
    machine.run("mount -t tmpfs -o size=4k,ro none /dev/shm")
    for _ in range(2):
        job.add_host(prefix=machine.enter)
    job.add_host(prefix=[*machine.enter, "env", "COORD_SHARED_MEMORY=0"])
    job.launch()
    pids = job.trains_on(3)
    first, second, third = map(shared_links, pids)
    assert len(first) == 1 and first == second and not third

    os.kill(pids[1], signal.SIGKILL)
    after = job.trains_on(3, without=[pids[1]])
    wait_until("the memory to go", lambda: not any(first & shared_links(pid) for pid in after))
    job.stop()
    job.check_same_run()
