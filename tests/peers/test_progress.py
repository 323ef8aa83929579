"""Progress on a terminal."""

import os
import pty
import subprocess
import termios
from contextlib import suppress

import programs
import pytest


@pytest.mark.parametrize(("log_format", "has_bar"), [("text", True), ("simple", False)])
def test_progress_is_a_bar_on_a_terminal_unless_lines_are_asked_for(
    endless_recipe, tmp_path, log_format, has_bar
):
    flags = endless_recipe | {"num_train_steps": 3, "output_dir": tmp_path / "out", "device": "cpu"}
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    environment = os.environ | {"TERM": "xterm", "XDG_CONFIG_HOME": str(tmp_path)}
    words = programs.command("coord", "launch", log_format=log_format, **flags)
    with subprocess.Popen(words, stdout=theirs, stderr=theirs, env=environment) as launch:
        os.close(theirs)
        screen = b""
        # Linux ends a terminal's output with an error.
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(4096):
                screen += more
    assert launch.returncode == 0, screen
    assert ("█" in screen.decode(), b"\nstep 3/3" in screen) == (has_bar, not has_bar)
    assert "step 3/3" in programs.run(programs.command("coord", "logs", tmp_path / "out"))
