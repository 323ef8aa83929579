"""Runs the programs of an unpacked zip in a Wine prefix of their own."""

import contextlib
import os
import subprocess
from pathlib import Path, PureWindowsPath

from live_job import DEADLINE_SECONDS, wait_until

NAMES = ["coord", "coord-worker", "shard-tool"]


class Wine:
    """`drive` is D:, and holds all that the programs read and write."""

    def __init__(self, drive, home, programs):
        self.drive, self.home, self.programs = drive, home, programs
        self.prefix = home / "prefix"
        self.started = []
        self.environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            # Wine reads the names of files in the locale's encoding.
            "LC_ALL": "C.UTF-8",
            "WINEPREFIX": str(self.prefix),
            "WINEDEBUG": "-all",
            # It would offer to download .NET and a browser, and add menus to the desktop.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=",
        }

    def boot(self):
        self.prefix.mkdir()
        # Otherwise Wine's services start with each program, and hold its pipes open after it.
        self.quietly("wineserver", "--persistent")
        self.quietly("wine", "wineboot", "--init")
        (self.prefix / "dosdevices/d:").symlink_to(self.drive)
        shim = self.prefix / "drive_c/windows/system32/bcryptprimitives.dll"
        if not shim.exists():
            self.compile("bcryptprimitives.c", shim, "-shared")

    def compile(self, source, output, *flags):
        source = Path(__file__).with_name(source)
        self.quietly("x86_64-w64-mingw32-gcc", *flags, "-o", output, source)
        return output

    def shut_down(self):
        """Ends this prefix's server, and with it every process of the prefix."""
        self.quietly("wineserver", "--kill", check=False)
        self.quietly("wineserver", "--wait")

    def quietly(self, *words, check=True):
        with (self.home / "log").open("ab") as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            subprocess.run(
                words, env=self.environment, timeout=DEADLINE_SECONDS, check=check, **streams
            )

    def path(self, path):
        return "D:\\" + "\\".join(path.relative_to(self.drive).parts)

    def start(self, program, *args, cwd=None, variables=None, prefix=(), **options):
        """`program` is one of ours or of Wine's. A `Path` among `args` is given as on Windows."""
        words = [self.programs / f"{program}.exe" if program in NAMES else program, *args]
        words = [self.path(it) if isinstance(it, Path) else str(it) for it in words]
        process = subprocess.Popen(
            [*prefix, "wine", *words],
            cwd=cwd or self.drive,
            env=self.environment | (variables or {}),
            **{"stdin": subprocess.DEVNULL} | options,
        )
        self.started.append(process)
        return process

    def run(self, *words, status=0, feed=b"", **options):
        """Returns the standard output and the standard error."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        process = self.start(*words, **pipes, **options)
        # Training has no deadline of its own, and may share its cores.
        output, errors = (it.decode() for it in process.communicate(feed, 5 * DEADLINE_SECONDS))
        assert process.returncode == status, output + errors
        return output, errors

    def processes(self):
        """Linux's ids of our programs' processes in this prefix."""
        mark = f"WINEPREFIX={self.prefix}\0".encode()
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                program = (process / "cmdline").read_bytes().split(b"\0")[0].decode()
                is_ours = PureWindowsPath(program).stem in NAMES
                if is_ours and mark in (process / "environ").read_bytes():
                    found.append(int(process.name))
        return found

    def kill(self, pid):
        """`pid` is Windows' own, as `coord status` shows it."""
        self.run("taskkill", "/f", "/pid", pid)

    def end_programs(self):
        while self.started:
            process = self.started.pop()
            process.kill()
            process.wait()
        wait_until("their workers and ranks to end with them", lambda: not self.processes())
