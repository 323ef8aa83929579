"""Times the way from a launch to its first step, and weighs an idle worker."""

import argparse
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import programs


def launch(folder: Path, **flags: object) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(dir=folder) as job:
        programs.run(programs.command("coord", "launch", output_dir=job, device="cpu", **flags))
        return programs.read_metrics(Path(job))


def measure_start(folder: Path, shards: Path, threads: int) -> None:
    recipe = {"input_file": shards, "arch": "bert_tiny", "train_batch_size": 32, "threads": threads}

    def seconds_to_first_step(**flags: object) -> str:
        samples = []
        for _ in range(5):
            started = time.time()
            metrics = launch(folder, **flags, **recipe, num_train_steps=1, num_warmup_steps=1)
            samples.append(metrics[0]["time"] - started)
        return f"{statistics.median(samples):.2f} s ({min(samples):.2f} to {max(samples):.2f})"

    def resident(worker: programs.Worker) -> str:
        return f"{programs.megabytes(worker.process.pid, 'VmRSS'):.1f} MB"

    print(f"Launch to the end of bert_tiny's first step: {seconds_to_first_step()}")
    with programs.Worker(folder / "worker") as worker:
        fresh, hosts = resident(worker), folder / "hosts.txt"
        hosts.write_text(worker.hosts_line)
        print(f"The same through a running worker: {seconds_to_first_step(nodes=hosts)}")
        print(f"An idle worker holds {fresh} when new, and {resident(worker)} after those jobs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="text with one sentence a line")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shards = programs.make_shards(flags.corpus, folder / "shards", 128, 1)
        measure_start(folder, shards, flags.threads)


if __name__ == "__main__":
    main()
