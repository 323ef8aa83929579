"""Times the live page and the report at a million steps, against parsing the metrics in Python.

A real job is brought to wait for a host, and its metrics are then replaced by a long made-up run.
"""

import argparse
import json
import math
import random
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import programs
from browser import chromium
from live_job import DEADLINE_SECONDS, LiveJob, fetch, footprint, small_recipe


def append_steps(path: Path, steps: Iterable[int], spike_at: int = 0) -> None:
    """Lines as long as real ones. The loss falls from 11 towards 1.5, and is 30 at the spike."""
    noise = random.Random(1).random
    with path.open("a") as file:
        for step in steps:
            loss = 30.0 if step == spike_at else 1.5 + 9 / (1 + step / 2000) ** 0.5 + noise() / 2
            file.write(
                f'{{"step":{step},"loss":{loss},"masked_lm_loss":{loss * 0.9},'
                f'"next_sentence_loss":{loss * 0.1},"learning_rate":{1e-4 / math.hypot(1, step / 1e5)},'
                f'"grad_norm":{1 + noise()},"tokens":32000,"world_size":8,'
                f'"time":{1.7e9 + step / 4 + noise() / 100},"batch_digest":"{step:016x}"}}\n'
            )


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def parse_in_python(path: Path) -> None:
    with path.open() as file:
        for line in file:
            json.loads(line)


def drawing_seconds(report: Path) -> float:
    """What the page's thread spends on parsing, the script and the layout."""
    with chromium() as browser:
        page = browser.new_page()
        session = page.context.new_cdp_session(page)
        session.send("Performance.enable", {"timeDomain": "threadTicks"})
        page.goto(report.as_uri(), timeout=DEADLINE_SECONDS * 1000)
        readings = session.send("Performance.getMetrics")["metrics"]
        return float(next(it["value"] for it in readings if it["name"] == "TaskDuration"))


def measure(job: LiveJob, steps: int) -> None:
    assert job.coordinator is not None
    metrics, data = job.output_dir / "metrics.jsonl", job.page() + "data.json"
    metrics.write_text("")
    append_steps(metrics, range(1, steps + 1), spike_at=steps // 3)
    peer = seconds(lambda: parse_in_python(metrics))
    print(
        f"{steps} steps, {metrics.stat().st_size / 1e6:.0f} MB; Python parses them in {peer:.2f} s"
    )

    def show(what: str, took: float) -> None:
        print(f"{what:<34}{took * 1e3:9.1f} ms{took / peer:9.4f} of Python's time")

    before = footprint(job.coordinator.pid)[0]
    show("the first request", seconds(lambda: fetch(data)))
    append_steps(metrics, range(steps + 1, steps + 101))
    show("a request after 100 more steps", seconds(lambda: fetch(data)))
    grown = footprint(job.coordinator.pid)[0] - before
    report = job.output_dir / "report.html"
    show(
        "coord report",
        seconds(lambda: programs.run(programs.command("coord", "report", job.output_dir))),
    )
    show("Chromium's processor time for it", drawing_seconds(report))
    spike = max(span["loss"][2] for span in json.loads(fetch(data))["steps"]["whole"])
    print(
        f"the report has {report.stat().st_size / 1e3:.0f} kB; the coordinator grew by {grown:.1f} MB"
    )
    print(f"the one step with a loss of 30 shows as {spike}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    flags = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        LiveJob(Path(folder), small_recipe(Path(folder), shards=2)) as job,
    ):
        hosts = [job.add_host(), job.add_host()]
        job.launch(min_ranks=2)
        job.trains_on(2)
        hosts[1].kill()
        job.await_event("waiting")
        measure(job, flags.steps)


if __name__ == "__main__":
    main()
