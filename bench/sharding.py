"""The speed table's rows for sharded state: memory, speed and recovery, against PyTorch's FSDP2."""

import contextlib
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import programs
from goals import Options, Row, alternate
from live_job import ENDLESS, Line, LiveJob, wait_until
from recovery import cost_of_kill
from torchrun_job import TorchrunJob
from training_sides import Records

LENGTH = 128
UNSHARDED: dict[str, object] = {"zero_stage": 0}
ONE_COPY: dict[str, object] = {"zero_stage": 3, "state_copies": 1}
TWO_COPIES: dict[str, object] = {"zero_stage": 3, "state_copies": 2}
# The first steps touch memory for the first time. The timed ones have their share of the backups.
WARM_STEPS, TIMED_STEPS = 2, 6
CHECKPOINT_STEPS = 20


class Sides:
    """Starts either side's ranks, each with one thread, on the same records."""

    def __init__(self, options: Options) -> None:
        import pytorch_bert
        import torch

        self.scratch = options.scratch
        self.shards = programs.make_shards(options.corpus, self.scratch / "shards", LENGTH, 1)
        sample = Records.make(options.corpus, self.scratch / "sample", LENGTH)
        self.mean_tokens = sample.mean_tokens()
        self.records = self.scratch / "records.pt"
        torch.save(pytorch_bert.read_records(sample.folder), self.records)

    @contextlib.contextmanager
    def coord(self, arch: str, ranks: int, share: int, **flags: object) -> Iterator[LiveJob]:
        recipe = {"input_file": self.shards, "arch": arch, "train_batch_size": ranks * share}
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            LiveJob(Path(folder), ENDLESS | recipe) as job,
        ):
            job.add_host(cpu_slots=ranks)
            job.launch(device="cpu", threads=1, min_ranks=ranks, **flags)
            yield job

    @contextlib.contextmanager
    def fsdp(self, arch: str, share: int, **flags: object) -> Iterator[TorchrunJob]:
        flags = {"save_checkpoints_steps": 10**8, "train_batch_size": 2 * share} | flags
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            TorchrunJob(
                Path(folder), "torchrun_fsdp.py", 2, records=self.records, arch=arch, **flags
            ) as job,
        ):
            yield job


def peak_megabytes(sides: Sides, arch: str, ranks: int, flags: dict[str, object]) -> float:
    """Of the largest rank, in a job that goes on training while a checkpoint is written."""
    with sides.coord(arch, ranks, 2, save_checkpoints_steps=2, **flags) as job:
        job.wait_for("a step", lambda: job.last_step()["step"] >= 2, poll=0.1)
        job.wait_for("a checkpoint", lambda: any(job.output_dir.glob("checkpoint-*")), poll=0.1)
        job.wait_for("the next update", lambda: job.last_step()["step"] >= 3, poll=0.1)
        return max(programs.megabytes(pid, "VmHWM") for pid in job.pids())


def timed(metrics: list[Line]) -> tuple[list[Line], float]:
    before, *steps = metrics[WARM_STEPS - 1 : WARM_STEPS + TIMED_STEPS]
    return steps, steps[-1]["time"] - before["time"]


def coord_speed(sides: Sides, arch: str, share: int, flags: dict[str, object]) -> float:
    """In sequences a second. Its steps take time by the token, so luck with padding is divided out."""
    with sides.coord(arch, 2, share, **flags) as job:
        steps = WARM_STEPS + TIMED_STEPS
        job.wait_for("the timed steps", lambda: job.last_step()["step"] >= steps, poll=0.2)
        lines, seconds = timed(job.metrics())
    return float(sum(line["tokens"] for line in lines) / sides.mean_tokens / seconds)


def fsdp_speed(sides: Sides, arch: str, share: int, setup: str) -> float:
    with sides.fsdp(arch, share, setup=setup) as job:
        wait_until("FSDP's first step", job.metrics, poll=0.2)
        job.await_steps(2, WARM_STEPS + TIMED_STEPS)
        return TIMED_STEPS * 2 * share / timed(job.metrics())[1]


def coord_recovery(sides: Sides, flags: dict[str, object]) -> float:
    with sides.coord("bert_mini", 2, 4, save_checkpoints_steps=CHECKPOINT_STEPS, **flags) as job:
        victim = job.trains_on(2, steps=CHECKPOINT_STEPS * 3 // 2)[1]
        killed = time.time()
        os.kill(victim, signal.SIGKILL)
        job.trains_on(2, without=[victim])
        return cost_of_kill(job.metrics(), killed)[0]


def fsdp_recovery(sides: Sides) -> float:
    with sides.fsdp("bert_mini", 4, save_checkpoints_steps=CHECKPOINT_STEPS) as job:
        job.await_steps(2, CHECKPOINT_STEPS * 3 // 2)
        killed = time.time()
        job.kill_trainer(1)
        job.await_steps(2, after=killed + 1)
        return cost_of_kill(job.metrics(), killed)[0]


def rows(options: Options) -> Iterator[Row]:
    sides = Sides(options)
    for arch in ["bert_large", "bert_base"]:
        if options.wants(work := f"{arch}, stage 3 on four ranks: a rank's peak memory"):
            ours = [peak_megabytes(sides, arch, 4, ONE_COPY)]
            whole = [peak_megabytes(sides, arch, 1, UNSHARDED)]
            yield Row(work, "an unsharded rank", "MB", 0.4, ours, whole, ceiling=True)

    if options.wants(work := "bert_base, stage 3 on two ranks: speed"):
        runs = {
            "sharded": partial(coord_speed, sides, "bert_base", 8, ONE_COPY),
            "unsharded": partial(coord_speed, sides, "bert_base", 8, UNSHARDED),
            "FSDP2": partial(fsdp_speed, sides, "bert_base", 8, "masked"),
            "FSDP2, compiled": partial(fsdp_speed, sides, "bert_base", 8, "compiled"),
        }
        speeds = alternate(runs, options.rounds)
        ours, whole = speeds["sharded"], speeds["unsharded"]
        yield Row(work, "two unsharded ranks", "seq/s", 0.9, ours, whole, percent=True)
        peer = max(["FSDP2", "FSDP2, compiled"], key=lambda it: statistics.median(speeds[it]))
        yield Row(work, peer, "seq/s", 1.3, ours, speeds[peer], details=speeds)

    work = "bert_mini, stage 3 with {}: from a kill to the end of the next step"
    if options.wants(work):
        runs = {
            "one copy": partial(coord_recovery, sides, ONE_COPY),
            "two copies": partial(coord_recovery, sides, TWO_COPIES),
            "peer": partial(fsdp_recovery, sides),
        }
        seconds = alternate(runs, options.rounds)
        theirs = seconds.pop("peer")
        for copies, ours in seconds.items():
            yield Row(work.format(copies), "FSDP2 under torchrun", "s", 10, ours, theirs, time=True)
