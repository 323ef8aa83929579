"""The speed table's rows for the all-reduce of two ranks, against Gloo and Open MPI."""

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import programs
from goals import Options, Row, alternate
from namespaces import ONE_HOST, Site, two_hosts

CARGO_TARGETS = ["--example", "time_all_reduce"]
HERE = Path(__file__).resolve().parent
# Bytes, and the calls in a group. Each side times seven groups and reports the median time of a
# call in the last five.
SIZES = {"4 KB": (4 << 10, 200), "1 MB": (1 << 20, 30), "64 MB": (64 << 20, 1)}
GOALS = {"Gloo": 2.0, "Open MPI": 1.0}

Sizes = Sequence[tuple[int, int]]


def spell(sizes: Sizes) -> list[str]:
    return [f"{length}:{repeats}" for length, repeats in sizes]


def start(site: Site, *words: object) -> subprocess.Popen[str]:
    line = [*site.enter, *map(str, words)]
    return subprocess.Popen(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def own_core(rank: int) -> list[str]:
    """Binds a rank as Open MPI does."""
    cores = sorted(os.sched_getaffinity(0))
    return ["taskset", "--cpu-list", str(cores[rank % len(cores)])]


def first_ranks_seconds(ranks: Sequence[subprocess.Popen[str]]) -> list[float]:
    outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode for rank in ranks):
        raise RuntimeError(f"{ranks[0].args!r} failed")
    return [float(line) for line in outputs[0].splitlines()]


def time_ring(sites: Sequence[Site], sizes: Sizes, precision: str = "f32") -> list[float]:
    program = programs.BIN_DIR / "examples" / "time_all_reduce"
    ranks = [
        start(site, *own_core(rank), program, rank, 2, site.address, precision, *spell(sizes))
        for rank, site in enumerate(sites)
    ]
    for rank, following in zip(ranks, ranks[1:] + ranks[:1], strict=True):
        assert rank.stdin and following.stdout
        print(following.stdout.readline(), end="", file=rank.stdin)
    for rank in ranks:
        assert rank.stdin
        rank.stdin.flush()
    return first_ranks_seconds(ranks)


def time_gloo(sites: Sequence[Site], sizes: Sizes, scratch: Path) -> list[float]:
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        script = [sys.executable, HERE / "gloo_all_reduce.py"]
        rest = [Path(folder) / "store", *spell(sizes)]
        ranks = [
            start(site, "env", f"GLOO_SOCKET_IFNAME={site.interface}", *script, rank, *rest)
            for rank, site in enumerate(sites)
        ]
        return first_ranks_seconds(ranks)


def time_open_mpi(sites: Sequence[Site], sizes: Sizes, scratch: Path) -> list[float]:
    """Over shared memory on one host, and TCP between two."""
    program, shell, (first, second) = scratch / "mpi_all_reduce", scratch / "shell", sites
    if not program.exists():
        programs.run(["mpicc", "-O2", "-o", str(program), str(HERE / "mpi_all_reduce.c")])
    words = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-np", "2"]
    settings = {"pml": "ob1", "btl": "vader,self", "oob_tcp_if_include": first.interface}
    if first != second:
        # It stands in for ssh, and starts within the user namespace that both hosts share.
        enter = shlex.join(word for word in second.enter if word != "--user")
        shell.write_text(f'#!/bin/sh\nshift\nexec {enter} sh -c "$*"\n')
        shell.chmod(0o700)
        words += ["--host", f"{first.address},{second.address}"]
        settings |= {"btl": "tcp,self", "btl_tcp_if_include": first.interface}
        settings |= {"plm_rsh_agent": str(shell), "orte_tmpdir_base": str(scratch)}
    words += [word for setting in settings.items() for word in ("--mca", *setting)]
    return first_ranks_seconds([start(first, *words, program, *spell(sizes))])


def wanted(options: Options, place: str) -> dict[str, tuple[int, int]]:
    works = {f"all-reduce of {name} {place}": size for name, size in SIZES.items()}
    return {work: size for work, size in works.items() if options.wants(work)}


def compare(
    options: Options, works: Mapping[str, tuple[int, int]], sites: Sequence[Site]
) -> Iterator[Row]:
    sizes = list(works.values())
    sides = {
        "coord": partial(time_ring, sites, sizes),
        "Open MPI": partial(time_open_mpi, sites, sizes, options.scratch),
        "Gloo": partial(time_gloo, sites, sizes, options.scratch),
    }
    results = alternate(sides, options.rounds)
    for index, work in enumerate(works):
        times = {side: [1e6 * run[index] for run in runs] for side, runs in results.items()}
        for peer, goal in GOALS.items():
            yield Row(work, peer, "µs", goal, times["coord"], times[peer], time=True)


def rows(options: Options) -> Iterator[Row]:
    if works := wanted(options, "on one host"):
        yield from compare(options, works, ONE_HOST)
    if works := wanted(options, "between namespaces"):
        try:
            with two_hosts() as hosts:
                yield from compare(options, works, hosts.sites)
        except PermissionError as error:
            for work in works:
                for peer, goal in GOALS.items():
                    yield Row(work, peer, "µs", goal, absent=str(error))
