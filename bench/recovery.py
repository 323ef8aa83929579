"""Kills ranks and hosts under coord and under a tuned torchrun, and compares what that costs."""

import argparse
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import programs
from live_job import ENDLESS, Line, LiveJob
from torchrun_job import TorchrunJob

ARCH, BATCH, LENGTH = "bert_mini", 8, 128
CHECKPOINT_STEPS = 50
KILL_PERIOD = 15
# Steps after a kill that may still pay for it.
SETTLING_STEPS = 4
# A step that ends this soon after a kill had got its gradients before it.
IN_FLIGHT_SECONDS = 0.1


def step_seconds(metrics: list[Line]) -> float:
    ends: list[float] = [step["time"] for step in metrics]
    return statistics.median(later - earlier for earlier, later in pairwise(ends))


def cost_of_kill(metrics: list[Line], killed: float) -> tuple[float, int]:
    """Seconds to the end of the next step, and the steps that are computed a second time. Those
    include the one that the kill broke off."""
    before = [step for step in metrics if step["time"] <= killed + IN_FLIGHT_SECONDS]
    after = metrics[len(before)]
    return after["time"] - killed, before[-1]["step"] + 2 - after["step"]


def steps_gained(last_step: Callable[[], int], kills: int, kill: Callable[[], None]) -> int:
    """How far the furthest step moves in `kills` periods, each with a kill at its start."""
    first, started = last_step(), time.monotonic()
    for period in range(kills):
        kill()
        time.sleep(max(0, started + (period + 1) * KILL_PERIOD - time.monotonic()))
    return last_step() - first


def share_of_own_period(metrics: list[Line], killed: float) -> float:
    """Throughput in a kill's period, as a share of that of the same period's settled steps.
    Unlike a comparison between periods, this does not move with the machine's speed."""
    before = max(step["time"] for step in metrics if step["time"] <= killed)
    ends: list[float] = [
        it["time"] for it in metrics if before <= it["time"] <= before + KILL_PERIOD
    ]
    settled = ends[SETTLING_STEPS:]
    usual = (settled[-1] - settled[0]) / (len(settled) - 1)
    return (len(ends) - 1) * usual / (ends[-1] - ends[0])


def measure_coord(folder: Path, shards: Path, kills: int) -> dict[str, list[float]]:
    recipe = ENDLESS | {"input_file": shards, "arch": ARCH, "train_batch_size": BATCH, "threads": 1}
    figures: dict[str, list[float]] = {}
    with LiveJob(folder, recipe) as job:
        job.add_host()
        host = job.add_host()
        job.launch(save_checkpoints_steps=CHECKPOINT_STEPS, keep_checkpoint_max=1)
        job.trains_on(2, steps=5)

        # Calm and disturbed periods alternate, so that a noisy spell hits both.
        calm, disturbed = 0, 0
        kill_times: list[float] = []

        def kill_rank() -> None:
            os.kill(job.pids()[len(kill_times) % 2], signal.SIGKILL)
            kill_times.append(time.time())

        for _ in range(kills):
            calm += steps_gained(lambda: job.last_step()["step"], 1, lambda: None)
            disturbed += steps_gained(lambda: job.last_step()["step"], 1, kill_rank)
        figures["share"] = [disturbed / calm]
        figures["own share"] = [share_of_own_period(job.metrics(), at) for at in kill_times]
        figures |= costs("rank", job.metrics(), kill_times)
        figures["step"] = [step_seconds(job.metrics())]
        figures["hold-up"] = checkpoint_delays(job.metrics(), kill_times, 1)
        # Writing and collecting take processor time from the ranks, which fill the machine.
        figures["checkpoint"] = checkpoint_delays(job.metrics(), kill_times, 8)

        kill_times = []
        for _ in range(kills):
            kill_times.append(time.time())
            host.kill()
            job.trains_on(1)
            host.start()
            job.trains_on(2, steps=5)
        figures |= costs("host", job.metrics(), kill_times)
        job.stop()
        if job.events("rewound"):
            raise RuntimeError("coord went back to a checkpoint, which its metrics do not show")
    return figures


def costs(kind: str, metrics: list[Line], kill_times: list[float]) -> dict[str, list[float]]:
    seconds, repeats = zip(*(cost_of_kill(metrics, at) for at in kill_times), strict=True)
    return {f"{kind} seconds": list(seconds), f"{kind} repeats": list(repeats)}


def checkpoint_delays(metrics: list[Line], kill_times: list[float], steps: int) -> list[float]:
    """What so many steps after each checkpoint take beyond usual ones, in steps."""
    usual, delays = step_seconds(metrics), []
    for saved in range(CHECKPOINT_STEPS, len(metrics) - steps, CHECKPOINT_STEPS):
        start, end = metrics[saved - 1]["time"], metrics[saved - 1 + steps]["time"]
        if not any(start - 2 < killed < end for killed in kill_times):
            delays.append((end - start) / usual - steps)
    return delays


def measure_torchrun(folder: Path, shards: Path, kills: int) -> dict[str, list[float]]:
    import pytorch_bert
    import torch

    torch.save(pytorch_bert.read_records(shards), folder / "records.pt")
    flags = {"arch": ARCH, "train_batch_size": BATCH, "save_checkpoints_steps": CHECKPOINT_STEPS}
    with TorchrunJob(folder, "torchrun_bert.py", 1, records=folder / "records.pt", **flags) as job:
        # Half-way between two checkpoints, where a failure falls on average.
        half_way = CHECKPOINT_STEPS * 3 // 2
        job.await_steps(2, half_way)
        usual, kill_times = step_seconds(job.metrics()), []

        def kill_trainer() -> None:
            kill_times.append(time.time())
            job.kill_trainer(1)

        for _ in range(2):
            kill_trainer()
            job.await_steps(2, half_way, after=kill_times[-1] + 1)
        figures = costs("rank", job.metrics(), kill_times) | {"step": [usual]}
        gained = steps_gained(lambda: max(it["step"] for it in job.metrics()), kills, kill_trainer)
        figures["share"] = [gained * usual / (kills * KILL_PERIOD)]

        job.await_steps(2, half_way, after=time.time())
        killed = time.time()
        job.kill_node(1)
        job.await_steps(1, after=killed)
        return figures | costs("host", job.metrics(), [killed])


ROWS = {
    "step": ("an undisturbed step, s", ".2f"),
    "rank seconds": ("a rank killed: to the end of the next step, s", ".2f"),
    "rank repeats": ("steps computed again", ".0f"),
    "host seconds": ("a host killed: to the end of the next step, s", ".2f"),
    "host repeats": ("steps computed again", ".0f"),
    "share": (f"throughput with a kill every {KILL_PERIOD} s, against calm periods", ".1%"),
    "own share": ("against the settled steps of the same period", ".1%"),
    "hold-up": ("a checkpoint delays the next step by, in steps", ".2f"),
    "checkpoint": ("and the next eight together by", ".2f"),
}


def cell(values: list[float], form: str) -> str:
    if not values:
        return ""
    spread = f" ({min(values):{form}} to {max(values):{form}})" if len(set(values)) > 1 else ""
    return f"{statistics.median(values):{form}}{spread}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="plain text, a sentence a line")
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--without_peer", action="store_true")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shards = programs.make_shards(flags.corpus, folder / "shards", LENGTH, dupe_factor=1)
        ours = measure_coord(folder, shards, flags.kills)
        theirs = {} if flags.without_peer else measure_torchrun(folder, shards, flags.kills)
    print("| | coord | torchrun | torchrun / coord |\n|---|---|---|---|")
    for key, (label, form) in ROWS.items():
        both = theirs and key.endswith("seconds")
        ratio = (
            f"{statistics.median(theirs[key]) / statistics.median(ours[key]):.0f}×" if both else ""
        )
        print(
            f"| {label} | {cell(ours[key], form)} | {cell(theirs.get(key, []), form)} | {ratio} |"
        )


if __name__ == "__main__":
    main()
