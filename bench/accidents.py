"""What befalls the surroundings of a live job. After each, it must save a checkpoint again."""

import contextlib
import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from live_job import LiveJob, wait_until

IN_NAMESPACE = "COORD_SOAK_HAS_OWN_MOUNTS"
DISK_SIZE = "256m"


def enter_own_mounts() -> None:
    """Runs this program again where it may mount, unseen by the rest of the machine."""
    if IN_NAMESPACE not in os.environ:
        words = ["unshare", "--map-root-user", "--mount", sys.executable, *sys.argv]
        os.execvpe(words[0], words, os.environ | {IN_NAMESPACE: "1"})


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={DISK_SIZE}", "none", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


class Terminal:
    """A pipe to a log, whose reader can stop reading."""

    def __init__(self, log: Path) -> None:
        source, self.input = os.pipe()
        self.is_read = threading.Event()
        self.is_read.set()
        threading.Thread(target=self.copy, args=(source, log), daemon=True).start()

    def copy(self, source: int, log: Path) -> None:
        while self.is_read.wait() and (text := os.read(source, 4096)):
            with log.open("ab") as file:
                file.write(text.replace(b"\0", b""))

    @contextlib.contextmanager
    def blocked(self) -> Iterator[None]:
        self.is_read.clear()
        # Opened anew, so that the launch's own end still blocks.
        own = os.open(f"/proc/self/fd/{self.input}", os.O_WRONLY | os.O_NONBLOCK)
        try:
            # The reader may be in one last read.
            for _ in range(2):
                with contextlib.suppress(BlockingIOError):
                    while True:
                        os.write(own, bytes(256))
                time.sleep(0.05)
            yield
        finally:
            os.close(own)
            self.is_read.set()


def delete(folder: Path, keep_folder: bool = False) -> None:
    """Again, if a program writes into it meanwhile."""

    def is_deleted() -> bool:
        try:
            for path in list(folder.iterdir()) if keep_folder else [folder]:
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.ENOENT):
                raise
            return False
        return True

    wait_until(f"{folder} to go", is_deleted)


class Accidents:
    """Each returns the ranks that it ends, which are none. Host 0's rank writes the checkpoints."""

    def __init__(self, job: LiveJob, jobs_disk: Path, workers_disk: Path) -> None:
        self.job, self.jobs_disk, self.workers_disk = job, jobs_disk, workers_disk
        self.terminal, self.numbers = Terminal(job.log), itertools.count()
        job.output = self.terminal.input

    def saves(self) -> list[int]:
        job, step = self.job, self.job.last_step()["step"]
        assert job.coordinator is not None
        job.coordinator.send_signal(signal.SIGUSR1)
        job.wait_for(
            "a checkpoint",
            lambda: any(event["step"] > step for event in job.events("checkpoint")),
            poll=0.05,
        )
        return []

    def move(self, parent: bool) -> list[int]:
        old, name = self.job.output_dir, f"moved-{next(self.numbers)}"
        moved = old.parent if parent else old
        target = moved.rename(moved.with_name(name))
        self.job.output_dir = target / old.name if parent else target
        self.saves()
        if moved.exists():
            raise AssertionError(f"the job has written to its old name, {moved}")
        return []

    def delete_folder(self) -> list[int]:
        restorations = len(self.job.events("folder_restored"))
        delete(self.job.output_dir)
        self.job.wait_for(
            "the folder", lambda: len(self.job.events("folder_restored")) > restorations, poll=0.05
        )
        return self.saves()

    def empty_state(self) -> list[int]:
        delete(self.job.hosts[0].state_dir, keep_folder=True)
        return self.saves()

    def fill(self, disk: Path) -> list[int]:
        job, ballast = self.job, disk / "ballast"
        with ballast.open("wb", buffering=0) as file:
            try:
                while True:
                    file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
        assert job.coordinator is not None
        job.coordinator.send_signal(signal.SIGUSR1)
        # The job's own disk has no room for an event that would say how that went.
        time.sleep(0.5)
        ballast.unlink()
        return self.saves()

    def block_output(self) -> list[int]:
        with self.terminal.blocked():
            self.saves()
            step = self.job.last_step()["step"]
            self.job.wait_for("more steps", lambda: self.job.last_step()["step"] > step + 10)
        return []

    def all(self) -> dict[str, Callable[[], list[int]]]:
        return {
            "folder moved": lambda: self.move(parent=False),
            "folder's parent moved": lambda: self.move(parent=True),
            "folder deleted": self.delete_folder,
            "worker's state emptied": self.empty_state,
            "job's disk full": lambda: self.fill(self.jobs_disk),
            "worker's disk full": lambda: self.fill(self.workers_disk),
            "output blocked": self.block_output,
        }
