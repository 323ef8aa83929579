"""Programs that run in the background, and end together with all that they started."""

import contextlib
import os
import shlex
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self


class Failure(Exception):
    """A check did not pass."""


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parent = int(stat.read_text().rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(stat.parent.name))
    found = [ancestor]
    for pid in found:
        found.extend(children.get(pid, []))
    return found[1:]


def is_running(pid: int) -> bool:
    try:
        return ") Z " not in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return False


class Process:
    """For a `with` block. Its waits fail at `deadline`, a time of the monotonic clock."""

    def __init__(
        self, words: list[str], log: Path, environment: dict[str, str], deadline: float
    ) -> None:
        self.name, self.deadline = Path(words[0]).name, deadline
        self.stdout, self.stderr = log.with_suffix(".out"), log.with_suffix(".err")
        log.with_suffix(".command").write_text(shlex.join(words) + "\n")
        with self.stdout.open("w") as out, self.stderr.open("w") as err:
            self.child = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=out, stderr=err, env=environment
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def output(self) -> str:
        return self.stdout.read_text(errors="replace")

    def failure(self, what: str) -> Failure:
        lines = self.output().splitlines()
        marked = [line for line in lines if line.startswith("FAILED")][:12]
        # The last line of `coord check-gpu` names a case that hung or crashed.
        marked = list(dict.fromkeys(marked + lines[-1:])) if marked else lines[-8:]
        last = self.stderr.read_text(errors="replace").splitlines()[-8:]
        return Failure("\n".join([f"{self.name} {what}", *marked, *last]))

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        while True:
            status = self.child.poll()
            if condition():
                return
            if status is not None:
                raise self.failure(f"ended with status {status} before {what}")
            if time.monotonic() > self.deadline:
                raise self.failure(f"ran out of time before {what}")
            time.sleep(0.02)

    def finish(self, on_line: Callable[[str], object] = lambda _: None) -> str:
        """Waits for it to succeed, and returns its standard output."""
        with self.stdout.open(errors="replace") as output:

            def has_ended() -> bool:
                status = self.child.poll()
                for line in output.readlines():
                    on_line(line.rstrip("\n"))
                return status is not None

            self.wait_until(has_ended, "its end")
        if self.child.returncode != 0:
            raise self.failure(f"ended with status {self.child.returncode}")
        return self.output()

    def kill(self) -> None:
        if self.child.poll() is not None:
            return
        family = [self.child.pid, *descendants(self.child.pid)]
        for pid in family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        # The next job needs their memory. One that is stuck in the driver may never end.
        patience = time.monotonic() + 5
        while any(map(is_running, family)) and time.monotonic() < patience:
            time.sleep(0.02)
        self.child.poll()
