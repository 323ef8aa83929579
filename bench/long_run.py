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
from browser import chromium, pixel_of, settled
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


def visit(url: str, spike_at: int, show: Callable[[str, float], None], what: str) -> None:
    """Opens the page, and then zooms to the spike in one turn of the wheel."""
    with chromium() as browser:
        page = browser.new_page()
        page.set_default_timeout(DEADLINE_SECONDS * 1000)
        page.goto("about:blank")
        show(f"{what} opens", seconds(lambda: (page.goto(url), settled(page))))
        page.mouse.move(*pixel_of(page, spike_at))
        single = page.locator("#loss-legend", has_text="at step")
        show(
            f"{what} zooms to single steps",
            seconds(lambda: (page.mouse.wheel(0, -1800), single.wait_for())),
        )
        page.locator("#events li", has_text="rose to 30.0").locator("button").click()
        page.locator("#loss-legend", has_text=f"30.0000at step {spike_at:,}").wait_for()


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
        print(f"{what:<54}{took * 1e3:9.1f} ms{took / peer:9.4f} of Python's time")

    before = footprint(job.coordinator.pid)[0]
    visit(job.page(), steps // 3, show, "the page, at the first visit,")
    visit(job.page(), steps // 3, show, "the page, at a later visit,")
    append_steps(metrics, range(steps + 1, steps + 101))
    show("a request after 100 more steps", seconds(lambda: fetch(data)))
    grown = footprint(job.coordinator.pid)[0] - before
    report = job.output_dir / "report.html"
    show(
        "coord report",
        seconds(lambda: programs.run(programs.command("coord", "report", job.output_dir))),
    )
    visit(report.as_uri(), steps // 3, show, "the report")
    print(
        f"the report has {report.stat().st_size / 1e6:.1f} MB; the coordinator grew by {grown:.1f} MB"
    )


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
