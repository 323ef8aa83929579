"""Strikes one job with random faults, and fails unless it stays the same run and leaks nothing."""

import argparse
import os
import random
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from accidents import Accidents, enter_own_mounts, small_disk
from live_job import Host, LiveJob, footprint, small_recipe

HOSTS = 4
# A rank that has trained this long starts with a clean record, so none is set aside.
STEPS_BETWEEN_FAULTS = 25
ALLOWED_GROWTH_MB = 5
ALLOWED_EXTRA_FILES = 2


class Faults:
    """Host 0 is spared, so that its worker and rank live through the whole soak. Each fault
    returns the ranks that must be gone when the job has recovered."""

    def __init__(self, job: LiveJob, dice: random.Random) -> None:
        self.job, self.dice = job, dice

    def signal_ranks(self, number: int, count: int = 1) -> list[int]:
        pids = self.dice.sample(self.job.pids()[1:], count)
        for pid in pids:
            os.kill(pid, number)
        return pids

    def end_worker(self, number: int) -> list[int]:
        index = self.dice.randrange(1, HOSTS)
        host, pid = self.job.hosts[index], self.job.pids()[index]
        host.process.send_signal(number)
        host.process.wait()
        self.job.trains_on(HOSTS - 1)
        host.start()
        return [pid]

    def silence_host(self) -> list[int]:
        index = self.dice.randrange(1, HOSTS)
        pids = [self.job.hosts[index].process.pid, self.job.pids()[index]]
        for number, ranks in [(signal.SIGSTOP, HOSTS - 1), (signal.SIGCONT, HOSTS)]:
            for pid in pids:
                os.kill(pid, number)
            self.job.trains_on(ranks)
        return []

    def kill_during_checkpoint(self) -> list[int]:
        assert self.job.coordinator is not None
        self.job.coordinator.send_signal(signal.SIGUSR1)
        time.sleep(self.dice.uniform(0, 0.02))
        return self.signal_ranks(signal.SIGKILL)

    def kill_coordinator(self) -> list[int]:
        self.job.kill_coordinator()
        time.sleep(self.dice.uniform(0, 0.3))
        joins = len(self.job.events("join"))
        self.job.launch()
        self.job.wait_for("the take-over", lambda: len(self.job.events("join")) > joins)
        return []

    def of_ranks_and_hosts(self) -> dict[str, Callable[[], list[int]]]:
        return {
            "rank killed": lambda: self.signal_ranks(signal.SIGKILL),
            "three ranks killed": lambda: self.signal_ranks(signal.SIGKILL, 3),
            "rank terminated": lambda: self.signal_ranks(signal.SIGTERM),
            "rank frozen": lambda: self.signal_ranks(signal.SIGSTOP),
            "rank killed during a checkpoint": self.kill_during_checkpoint,
            "worker killed": lambda: self.end_worker(signal.SIGKILL),
            "worker stopped": lambda: self.end_worker(signal.SIGTERM),
            "host silent": self.silence_host,
        }


def soak(
    job: LiveJob, accidents: Accidents, count: int, dice: random.Random
) -> dict[str, list[tuple[float, int]]]:
    """The coordinator is killed only in the first fifth, so that the last one can show a leak.
    Returns the footprints after each later fault."""
    faults, struck = Faults(job, dice), Counter[str]()
    footprints: dict[str, list[tuple[float, int]]] = {"coordinator": [], "worker": [], "rank": []}
    survivor = job.trains_on(HOSTS, steps=STEPS_BETWEEN_FAULTS)[0]
    for number in range(count):
        choices = faults.of_ranks_and_hosts() | accidents.all()
        is_early = number < count // 5
        name = dice.choice([*choices, *["coordinator killed"] * (3 * is_early)])
        struck[name] += 1
        job.trains_on(HOSTS, choices.get(name, faults.kill_coordinator)(), STEPS_BETWEEN_FAULTS)
        if not is_early and job.coordinator:
            pids = [job.coordinator.pid, job.hosts[0].process.pid, survivor]
            for samples, pid in zip(footprints.values(), pids, strict=True):
                samples.append(footprint(pid))
    print(", ".join(f"{name} {times}" for name, times in struck.most_common()))
    return footprints


def is_flat(name: str, samples: list[tuple[float, int]]) -> bool:
    """Compares the least of the second quarter with that of the last, which no passing use shows in."""
    quarter = max(1, len(samples) // 4)
    spans = samples[quarter : 2 * quarter], samples[-quarter:]
    (early_mb, early_files), (late_mb, late_files) = (
        map(min, zip(*it, strict=True)) for it in spans
    )
    print(f"{name}: {early_mb:.1f} to {late_mb:.1f} MB, {early_files} to {late_files} open files")
    return bool(
        late_mb <= early_mb + ALLOWED_GROWTH_MB and late_files <= early_files + ALLOWED_EXTRA_FILES
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--heartbeat_timeout", default="1s")
    flags = parser.parse_args()
    enter_own_mounts()
    with (
        tempfile.TemporaryDirectory() as folder,
        small_disk(Path(folder) / "jobs-disk") as jobs_disk,
        small_disk(Path(folder) / "workers-disk") as workers_disk,
        LiveJob(Path(folder), small_recipe(Path(folder), shards=8)) as job,
    ):
        job.output_dir = jobs_disk / "runs" / "out"
        accidents = Accidents(job, jobs_disk, workers_disk)
        job.list_host(Host(workers_disk / "host-0", job.keys))
        for _ in range(1, HOSTS):
            job.add_host()
        job.launch(
            heartbeat_timeout=flags.heartbeat_timeout,
            save_checkpoints_steps=100,
            keep_checkpoint_max=2,
        )
        footprints = soak(job, accidents, flags.faults, random.Random(flags.seed))
        job.stop()
        flat = [is_flat(name, samples) for name, samples in footprints.items()]
        left = [path for host in job.hosts for path in host.state_dir.glob("jobs-1/*")]
        rewinds, worst = job.events("rewound"), job.check_same_run()
        print(
            f"{len(job.metrics())} steps with an undisturbed run's batches; losses within {worst:.0e}"
        )
    if not all(flat) or left or rewinds:
        raise SystemExit(f"FAILED: flat {flat}, left behind {left}, went back {rewinds}")


if __name__ == "__main__":
    main()
