"""One run of the check: its folder, its time budget and its verdicts."""

import argparse
import contextlib
import itertools
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import programs

from .processes import Failure, Process

Metrics = list[dict[str, Any]]


class Skipped(Exception):
    """This machine cannot run a check."""


def json_lines(text: str) -> Metrics:
    """The whole lines that hold an object."""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]


def metrics_of(job: Path) -> Metrics:
    path = job / "metrics.jsonl"
    return json_lines(path.read_text()) if path.exists() else []


class Session:
    def __init__(self, folder: Path, flags: argparse.Namespace) -> None:
        self.folder, self.flags = folder, flags
        self.device = "wgpu" if flags.mode == "wgpu" else "cuda"
        self.started = time.monotonic()
        self.deadline: float = self.started + flags.seconds
        self.verdicts: list[tuple[str, str]] = []
        self.tables: list[str] = []
        self.processes: list[Process] = []
        self.numbers = itertools.count()
        self.printing = threading.Lock()
        self.environment = os.environ | {
            "COORD_BIN_DIR": str(programs.BIN_DIR),
            "COORD_KERNEL_CACHE": str(folder / "kernels"),
            "XDG_CONFIG_HOME": str(folder / "config"),
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(programs.ROOT / "bench"), os.environ.get("PYTHONPATH")])
            ),
        }

    def say(self, text: str) -> None:
        """Into the logs first, since the terminal may be gone."""
        with self.printing, (self.folder / "gpu-check.log").open("a") as transcript:
            print(text, file=transcript, flush=True)
            with contextlib.suppress(OSError):
                print(text, flush=True)

    def path(self, kind: str) -> Path:
        """A name that nothing has yet."""
        return self.folder / f"{kind}-{next(self.numbers)}"

    def start(self, words: list[str], share: float = 0.25, **variables: str) -> Process:
        """A program gets only a share of the budget, so that one hang does not hide the rest."""
        if time.monotonic() > self.deadline:
            raise Failure("the time budget is spent")
        deadline = min(self.deadline, time.monotonic() + share * self.flags.seconds)
        process = Process(words, self.path("log"), self.environment | variables, deadline)
        self.processes.append(process)
        return process

    def run(self, words: list[str], share: float = 0.25) -> str:
        with self.start(words, share) as process:
            return process.finish()

    @contextlib.contextmanager
    def launch(self, words: list[str], **variables: str) -> Iterator[tuple[Process, Path]]:
        job = self.path("job")
        command = programs.command("coord", "launch", *words, output_dir=job)
        with self.start(command, 0.25, **variables) as process:
            yield process, job

    def first_steps(self, count: int, words: list[str]) -> Metrics:
        """Cuts a longer job short, which spares it the time to save a large model."""
        with self.launch(words) as (process, job):
            process.wait_until(lambda: len(metrics_of(job)) >= count, f"step {count}")
        return metrics_of(job)[:count]

    def peer(self, task: str, share: float, **flags: object) -> Process:
        flags["device"] = self.flags.peer_device
        words = [self.flags.python, "-m", "gpu_check.peer", task, *options(**flags)]
        return self.start(words, share)

    def check(self, name: str, body: Callable[[], str | None], is_needed: bool = False) -> None:
        """Runs `body`, which may return a remark, and keeps the verdict whatever happens."""
        if not is_needed and not re.search(self.flags.only, name):
            return
        started = time.monotonic()
        self.say(f"running {name}")
        try:
            verdict, remark = "ok", body() or ""
        except Skipped as reason:
            verdict, remark = "skipped", str(reason)
        except Failure as reason:
            verdict, remark = "FAILED", str(reason)
        except Exception as error:  # noqa: BLE001 - one run is to show everything
            verdict, remark = "FAILED", repr(error)
        first, _, rest = remark.partition("\n")
        line = f"{verdict:7} {name}{': ' * bool(first)}{first}"
        self.verdicts.append((verdict, line))
        details = "".join(f"\n        {detail}" for detail in rest.splitlines())
        self.say(f"{line} [{time.monotonic() - started:.0f} s]{details}")

    def check_together(
        self, checks: dict[str, Callable[[], str | None]], *beside: Callable[[], None]
    ) -> None:
        with ThreadPoolExecutor(max(2, min(6, (os.cpu_count() or 1) // 2))) as pool:
            try:
                for work in beside:
                    pool.submit(work)
                list(pool.map(self.check, checks, checks.values()))
            except KeyboardInterrupt:
                self.end_all()
                raise

    def table(self, title: str, rows: list[list[str]]) -> None:
        """Keeps a table, whose first row is its head, for the summary."""
        if len(rows) > 1:
            lines = [f"| {' | '.join(row)} |" for row in rows]
            lines.insert(1, "|" + "---|" * len(rows[0]))
            self.tables.append("\n".join([title, "", *lines]))

    def end_all(self) -> None:
        self.deadline = 0
        for process in self.processes:
            process.deadline = 0
            process.kill()

    def summarise(self) -> bool:
        """Prints the tables and the verdicts, and says whether all is well."""
        self.say(f"\n== summary, after {time.monotonic() - self.started:.0f} s")
        for table in self.tables:
            self.say(f"{table}\n")
        self.say("\n".join(line for _, line in self.verdicts) or "no check matches --only")
        return bool(self.verdicts) and all(verdict != "FAILED" for verdict, _ in self.verdicts)


def options(**flags: object) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]
