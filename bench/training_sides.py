"""The sides of the training rows: coord, and peers that stay alive from round to round."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import programs
from live_job import ENDLESS, LiveJob

VOCABULARY = 30522


@dataclass(frozen=True)
class Records:
    """A folder with one shard, and the tokens and predictions of each record in it."""

    folder: Path
    sizes: list[tuple[int, int]]

    @classmethod
    def make(cls, corpus: Path, folder: Path, length: int) -> Self:
        """One shard is plenty, and more would swell the memory of the peer, which holds them."""
        shard = min(programs.make_shards(corpus, folder / "all", length, 1).glob("*.tfrecord"))
        shard = shard.rename(folder / shard.name)
        lines = programs.run(programs.command("shard-tool", "inspect", shard, "--json"))
        records = map(json.loads, lines.splitlines())
        sizes = [(sum(it["input_mask"]), int(sum(it["masked_lm_weights"]))) for it in records]
        return cls(folder, sizes)

    def mean_tokens(self) -> float:
        return statistics.mean(tokens for tokens, _ in self.sizes)

    def mean_operations(self, layers: int, hidden: int) -> float:
        """Of a record's products, forward and backward. Nothing counts that coord leaves out or
        computes twice: padding, and the end of the last layer where no head reads it."""

        def multiplications(tokens: int, predictions: int) -> int:
            attention = layers * (3 * tokens * hidden**2 + 2 * tokens**2 * hidden)
            rest = 9 * hidden**2 * ((layers - 1) * tokens + predictions + 1)
            return attention + rest + predictions * hidden * (hidden + VOCABULARY) + hidden**2

        return 6 * statistics.mean(multiplications(*size) for size in self.sizes)


class Peer:
    """A script that prints a line of JSON for each line that it reads, for a `with` block."""

    def __init__(self, script: str, threads: int, *words: str) -> None:
        counts = {f"{library}_NUM_THREADS": str(threads) for library in ["OMP", "MKL", "OPENBLAS"]}
        self.name = " ".join([script, *words])
        self.process = subprocess.Popen(
            [sys.executable, Path(__file__).with_name(script), *words],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | counts,
            text=True,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.communicate()

    def ask(self) -> dict[str, float]:
        assert self.process.stdout is not None
        print(file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        if not line:
            raise RuntimeError(f"{self.name} ended with {self.process.wait()}")
        return dict(json.loads(line))

    def step_seconds(self, steps: int) -> float:
        return statistics.mean(self.ask()["seconds"] for _ in range(steps))


def start_pytorch(script: str, setup: str, recipe: Mapping[str, Any]) -> Peer:
    flags = {**recipe, **ENDLESS, "setup": setup}
    del flags["save_checkpoints_steps"]
    words = [f"--{name}={value}" for name, value in flags.items()]
    return Peer(script, recipe["threads"], "--paced", *words)


def coord_tokens_a_second(scratch: Path, recipe: dict[str, Any], steps: int) -> float:
    """Over `steps` steps of a new job, after one in which it first touches its memory."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        LiveJob(Path(folder), ENDLESS | recipe) as job,
    ):
        job.add_host()
        job.launch(device="cpu")
        job.wait_for("the timed steps", lambda: job.last_step()["step"] > steps, poll=0.1)
        first, *timed = job.metrics()[: steps + 1]
    return float(sum(step["tokens"] for step in timed) / (timed[-1]["time"] - first["time"]))


def coord_peak_megabytes(scratch: Path, recipe: dict[str, Any]) -> float:
    """The sum of the peaks of coordinator, worker and rank, in a job that goes on training while a
    checkpoint is written and collected."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        LiveJob(Path(folder), ENDLESS | recipe) as job,
    ):
        worker = job.add_host().process
        job.launch(device="cpu", save_checkpoints_steps=2)
        job.wait_for("a checkpoint", lambda: any(job.output_dir.glob("checkpoint-*")), poll=0.1)
        job.wait_for("the next update", lambda: job.last_step()["step"] >= 3, poll=0.1)
        assert job.coordinator is not None
        pids = [job.coordinator.pid, worker.pid, *job.pids()]
        return sum(programs.megabytes(pid, "VmHWM") for pid in pids)
