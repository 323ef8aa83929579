"""`coord run` against torchrun: the launcher's own share of start-up and restart, and its memory.

The ranks are shell commands that note the time and sleep, so nothing but the launcher is measured.
"""

import argparse
import array
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import programs
from live_job import wait_until
from torchrun_job import TUNED_VARIABLES, node_command

RANKS = 2
PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Bits of an entry in /proc/PID/pagemap.
IS_PRESENT, IS_FILE = 1 << 63, 1 << 61
RANK = ["sh", "rank.sh"]
RANK_SCRIPT = 'echo $$ "$(date +%s.%N)" >> starts; exec sleep 600'
FLOOD_BYTES = 10**9
# Rank 0 floods when told to. Rank 1 prints a hundred lines a second, and notes its longest pause.
FLOOD = f"""
import os, time
if os.environ["RANK"] == "0":
    open("ready", "w").close()
    while not os.path.exists("go"):
        time.sleep(0.01)
    block = (b"x" * 99 + b"\\n") * 10_000
    for _ in range({FLOOD_BYTES} // len(block)):
        os.write(1, block)
    open("done", "w").close()
else:
    last, longest = time.monotonic(), 0.0
    while not os.path.exists("done"):
        print("tick")
        time.sleep(0.01)
        longest, last = max(longest, time.monotonic() - last), time.monotonic()
    with open("pause", "w") as file:
        file.write(str(longest))
time.sleep(600)
"""


@dataclass
class Launch:
    commands: list[list[str]]
    # The process ids of workers that were running already.
    workers: list[int]


def family(pid: int) -> list[int]:
    files = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for file in files for child in file.read_text().split()]
    return [pid, *(member for child in children for member in family(child))]


def peak_megabytes(pid: int) -> float:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) * 1024 / 1e6


def resident_pages(pid: int) -> Iterator[tuple[str, int]]:
    """A page of a file has the same name in every process that maps it."""
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, access, offset, device, inode, *_ = line.split()
            first, end = (int(address, 16) // PAGE_BYTES for address in span.split("-"))
            if not access.startswith("r"):
                continue
            entries = array.array("Q", os.pread(pagemap.fileno(), 8 * (end - first), 8 * first))
            for index, entry in enumerate(entries):
                if entry & IS_PRESENT and entry & IS_FILE:
                    yield f"{device} {inode}", int(offset, 16) // PAGE_BYTES + index
                elif entry & IS_PRESENT:
                    yield str(pid), first + index


@contextlib.contextmanager
def running(launch: Launch, folder: Path) -> Iterator[list[int]]:
    """Yields the launchers' process ids, and ends them afterwards."""
    with (folder / "launcher.log").open("wb") as log:
        launchers = [
            subprocess.Popen(
                words,
                cwd=folder,
                env=os.environ | TUNED_VARIABLES,
                stdout=subprocess.DEVNULL,
                stderr=log,
            )
            for words in launch.commands
        ]
    try:
        yield [launcher.pid for launcher in launchers]
    finally:
        for launcher in launchers:
            launcher.terminate()
        for launcher in launchers:
            launcher.wait()


def measure(launch: Launch, folder: Path) -> dict[str, float]:
    starts = folder / "starts"
    starts.write_text("")
    (folder / "rank.sh").write_text(RANK_SCRIPT)

    def await_ranks(count: int) -> tuple[list[int], float]:
        wait_until("the ranks", lambda: starts.read_text().count("\n") >= count)
        lines = [line.split() for line in starts.read_text().splitlines()[-RANKS:]]
        return [int(pid) for pid, _ in lines], max(float(at) for _, at in lines)

    began = time.time()
    with running(launch, folder) as launchers:
        ranks, started = await_ranks(RANKS)
        time.sleep(0.5)
        first_host = [pid for root in launchers[:1] + launch.workers[:1] for pid in family(root)]
        pages = {page for pid in first_host if pid not in ranks for page in resident_pages(pid)}
        killed = time.time()
        os.kill(ranks[-1], signal.SIGKILL)
        _, restarted = await_ranks(2 * RANKS)
    return {
        "start-up, s": started - began,
        "restart, s": restarted - killed,
        "memory per host, MB": len(pages) * PAGE_BYTES / 1e6,
    }


def flood(launch: Launch, folder: Path) -> None:
    (folder / "flood.py").write_text(FLOOD)
    with running(launch, folder) as launchers:
        wait_until("the loud rank", (folder / "ready").exists)
        time.sleep(0.5)
        processes = [pid for root in launchers + launch.workers for pid in family(root)]
        ours = [it for it in processes if "flood.py" not in rank_script(it)]
        before, began = sum(peak_megabytes(pid) for pid in ours), time.time()
        (folder / "go").touch()
        pause = folder / "pause"
        wait_until("the flood's end", lambda: pause.exists() and pause.read_text(), poll=0.1)
        seconds, after = time.time() - began, sum(peak_megabytes(pid) for pid in ours)
    logged = (folder / "job" / "logs" / "rank-0.log").stat().st_size
    print(
        f"\nOne rank printed {FLOOD_BYTES / 1e9:g} GB in {seconds:.1f} s, and its log holds "
        f"{logged / 1e9:.2f} GB. The other's longest pause between lines 10 ms apart was "
        f"{1000 * float(pause.read_text()):.0f} ms. The peak memory of all our processes went "
        f"from {before:.1f} to {after:.1f} MB."
    )


def rank_script(pid: int) -> list[str]:
    """The word after `python -u`, if the process was started so."""
    words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return words[2:3] if words[1:2] == ["-u"] else []


def compare(
    case: str, ours: Launch, theirs: Callable[[], Launch], folder: Path, repeats: int
) -> None:
    pairs = [(measure(ours, folder), measure(theirs(), folder)) for _ in range(repeats)]
    for figure in pairs[0][0]:
        coord, torchrun = (statistics.median(it[figure] for it in side) for side in zip(*pairs))
        ratio = f"1/{torchrun / coord:.1f}"
        print(f"| {case} | {figure} | {coord:.3g} | {torchrun:.3g} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--parts", nargs="+", default=["one", "two", "flood"])
    flags = parser.parse_args()
    coord = programs.command("coord", "run", output_dir="job", max_restarts=1)
    two_ranks = f"--nproc-per-node={RANKS}"

    def one_agent() -> Launch:
        words = [sys.executable, "-m", "torch.distributed.run", "--standalone", two_ranks]
        words += ["--local-addr=127.0.0.1", "--max-restarts=1", "--no-python", *RANK]
        return Launch([words], [])

    def two_agents() -> Launch:
        port = programs.free_port()
        nodes = [node_command(port, is_host, fewest=RANKS) for is_host in (True, False)]
        return Launch([[*node, "--no-python", *RANK] for node in nodes], [])

    with (
        tempfile.TemporaryDirectory() as name,
        programs.Worker(Path(name) / "a") as first,
        programs.Worker(Path(name) / "b") as second,
    ):
        folder, workers = Path(name), [first.process.pid, second.process.pid]
        (folder / "hosts.txt").write_text(first.hosts_line + second.hosts_line)
        on_hosts = [*coord, "--nodes=hosts.txt"]
        print("| Case | Figure | coord run | torchrun | Ratio |\n|---|---|---|---|---|")
        if "one" in flags.parts:
            ours = Launch([[*coord, two_ranks, *RANK]], [])
            compare("one host, two ranks", ours, one_agent, folder, flags.repeats)
        if "two" in flags.parts:
            ours = Launch([[*on_hosts, *RANK]], workers)
            compare("two hosts, a rank each", ours, two_agents, folder, flags.repeats)
        if "flood" in flags.parts:
            flood(Launch([[*on_hosts, sys.executable, "-u", "flood.py"]], workers), folder)


if __name__ == "__main__":
    main()
