"""One of Gloo's two ranks in all_reduce.py: RANK STORE_FILE BYTES:REPEATS...

It prints each size's median seconds, with or without a core of its own, whichever is faster."""

import os
import statistics
import sys
import timeit

import torch
import torch.distributed as dist

WARM_GROUPS, TIMED_GROUPS = 2, 5


def median_seconds(values: torch.Tensor, repeats: int, cores: list[int]) -> float:
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)
    groups = WARM_GROUPS + TIMED_GROUPS
    times = timeit.repeat(lambda: dist.all_reduce(values), number=repeats, repeat=groups)
    return statistics.median(times[WARM_GROUPS:]) / repeats


def main(rank: str, store: str, *sizes: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=2)
    cores = sorted(os.sched_getaffinity(0))
    bindings = [cores, [cores[int(rank) % len(cores)]]]
    for size in sizes:
        length, repeats = map(int, size.split(":"))
        values = torch.zeros(length // 4)
        print(min(median_seconds(values, repeats, allowed) for allowed in bindings))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
