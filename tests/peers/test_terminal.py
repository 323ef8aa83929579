"""A job on a real terminal whose user has pressed Ctrl-S."""

import os
import pty
import re
import select
import subprocess
import termios
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import programs

SAMPLE = Path(__file__).parents[2] / "samples/sample.txt"
CTRL_S, CTRL_Q = b"\x13", b"\x11"
DEADLINE_SECONDS = 120


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def rows_shown(output: bytes) -> list[str]:
    """What stays on each row, where a carriage return has the next text cover the last."""
    rows = []
    for line in output.decode().split("\n"):
        row = ""
        for part in line.split("\r"):
            row = part + row[len(part) :]
        rows.append(row.rstrip())
    return rows


def test_a_job_trains_and_stops_behind_ctrl_s_and_then_shows_every_line(tmp_path: Path) -> None:
    job = tmp_path / "job"
    flags = {"arch": "bert_tiny", "max_seq_length": 16, "train_batch_size": 2, "log_interval": 1}
    words = programs.command(
        "coord", "launch", input_file=SAMPLE, output_dir=job, device="cpu", threads=1, **flags
    )
    environment = os.environ | {"TERM": "xterm", "XDG_CONFIG_HOME": str(tmp_path)}
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 200))

    def steps() -> int:
        metrics = job / "metrics.jsonl"
        return metrics.read_text().count("\n") if metrics.exists() else 0

    launch = subprocess.Popen(words, stdout=theirs, stderr=theirs, env=environment)
    with open(ours, "r+b", buffering=0) as terminal:
        try:
            screen = b""
            while b" left" not in screen or b"step 2/" not in screen:
                screen += terminal.read(4096)
            terminal.write(CTRL_S)
            wait_until(lambda: not select.select([], [theirs], [], 0)[1])
            os.close(theirs)
            paused_at = steps()
            wait_until(lambda: steps() >= paused_at + 20)
            stop = programs.command("coord", "stop", job)
            subprocess.run(stop, check=True, timeout=DEADLINE_SECONDS)
            assert (job / f"checkpoint-{steps()}").is_dir() and launch.poll() is None

            terminal.write(CTRL_Q)
            # Linux ends a terminal's output with an error.
            with suppress(OSError):
                while more := terminal.read(4096):
                    screen += more
            assert launch.wait(DEADLINE_SECONDS) == 0
        finally:
            launch.kill()
            launch.wait()

    rows = rows_shown(screen)
    progress = r"step (\d+)/100000  loss .* tokens/s  [^░]* left  [\d.]+ \w?FLOP/s"
    lines = [re.fullmatch(progress, row) for row in rows]
    assert [int(line[1]) for line in lines if line] == list(range(1, steps() + 1))
    assert sum("░" in row for row in rows) == 1
    assert rows[-2:] == [f"stopped at step {steps()}; the same command resumes", ""]
