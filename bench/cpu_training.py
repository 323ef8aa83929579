"""Compares CPU training with PyTorch on the same records and threads; times start-up too."""

import argparse
import os
import re
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import programs

LENGTH = 128
BATCHES = {"bert_tiny": 32, "bert_mini": 32, "bert_base": 8}
SETUPS = {
    "plain": "plain Hugging Face",
    "masked": "PyTorch: masked positions only, SDPA, fused AdamW",
    "compiled": "the same with torch.compile",
}
# These steps hold compilation and first touches of memory.
WARM_STEPS = 3


def launch(folder: Path, **flags: object) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=folder) as job:
        programs.run(programs.command("coord", "launch", output_dir=job, device="cpu", **flags))
        return programs.read_metrics(Path(job))


def median_step_seconds(metrics: list[dict[str, Any]]) -> float:
    ends: list[float] = [step["time"] for step in metrics[WARM_STEPS - 1 :]]
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def recipe(shards: Path, arch: str, steps: int, threads: int) -> dict[str, object]:
    return {
        "input_file": shards,
        "arch": arch,
        "train_batch_size": BATCHES[arch],
        "learning_rate": 1e-4,
        "num_train_steps": steps,
        "num_warmup_steps": 1,
        "threads": threads,
    }


def compare_speed(folder: Path, shards: Path, arch: str, flags: argparse.Namespace) -> None:
    """Alternates the runs, so that a noisy spell hits every side."""
    settings = recipe(shards, arch, WARM_STEPS + flags.steps, flags.threads)
    speeds: dict[str, list[float]] = {name: [] for name in ["coord", *flags.setups]}
    for _ in range(flags.rounds):
        for name, rounds in speeds.items():
            if name == "coord":
                metrics = launch(folder, **settings)
            else:
                metrics = programs.train_with_pytorch(setup=name, **settings)
            rounds.append(BATCHES[arch] / median_step_seconds(metrics))

    print(f"\n| {arch}, batch {BATCHES[arch]} | sequences/s (range) | coord's speed-up |")
    print("|---|---|---|")
    ours = statistics.median(speeds["coord"])
    for name, rounds in speeds.items():
        speed, spread = statistics.median(rounds), f"{min(rounds):.2f} to {max(rounds):.2f}"
        print(f"| {SETUPS.get(name, name)} | {speed:.2f} ({spread}) | {ours / speed:.2f}x |")


def measure_start(folder: Path, shards: Path, threads: int) -> None:
    def seconds_to_first_step(**flags: object) -> str:
        samples = []
        for _ in range(5):
            started = time.time()
            metrics = launch(folder, **flags, **recipe(shards, "bert_tiny", 1, threads))
            samples.append(metrics[0]["time"] - started)
        return f"{statistics.median(samples):.2f} s ({min(samples):.2f} to {max(samples):.2f})"

    def resident(worker: programs.Worker) -> str:
        found = re.findall(
            r"VmRSS:\s*(\d+)", Path(f"/proc/{worker.process.pid}/status").read_text()
        )
        return f"{int(found[0]) * 1024 / 1e6:.1f} MB"

    print(f"\nLaunch to the end of bert_tiny's first step: {seconds_to_first_step()}")
    with programs.Worker(folder / "worker") as worker:
        fresh, hosts = resident(worker), folder / "hosts.txt"
        hosts.write_text(worker.hosts_line)
        print(f"The same through a running worker: {seconds_to_first_step(nodes=hosts)}")
        print(f"An idle worker holds {fresh} when new, and {resident(worker)} after those jobs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="text with one sentence a line")
    parser.add_argument("--archs", nargs="*", choices=BATCHES, default=["bert_mini"])
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=list(SETUPS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=7, help="timed steps in each run")
    flags = parser.parse_args()

    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{names[0] if names else 'unnamed processor'}, {flags.threads} threads, length {LENGTH}")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shards = programs.make_shards(flags.corpus, folder / "shards", LENGTH, 1)
        measure_start(folder, shards, flags.threads)
        for arch in flags.archs:
            compare_speed(folder, shards, arch, flags)


if __name__ == "__main__":
    main()
