"""The two archives: what another machine needs for the check, and the logs that come back."""

import contextlib
import io
import subprocess
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

import programs

from .processes import Failure

PROGRAMS = ["coord", "coord-worker", "shard-tool"]
MOST_PACKED_BYTES = 60_000_000
# Weights, shards, the user's corpus and keys have other endings.
LOG_SUFFIXES = {".command", ".out", ".err", ".log", ".json", ".jsonl", ".toml"}
SECONDS_BETWEEN_SAVES = 5


@contextlib.contextmanager
def replacing(archive: Path) -> Iterator[tarfile.TarFile]:
    """The file is whole at every moment."""
    draft = archive.with_name(f".{archive.name}.draft")
    try:
        with tarfile.open(draft, "w:gz", compresslevel=6) as tar:
            yield tar
        draft.replace(archive)
    finally:
        draft.unlink(missing_ok=True)


def pack(archive: Path) -> None:
    """It unpacks into the repository's layout, with the programs in target/release."""
    bench = programs.ROOT / "bench"
    sources = [bench / "gpu-check", *bench.rglob("*.py"), programs.ROOT / "samples/sample.txt"]
    with tempfile.TemporaryDirectory() as folder, replacing(archive) as tar:
        for source in sources:
            tar.add(source, source.relative_to(programs.ROOT))
        for name in PROGRAMS:
            stripped = Path(folder) / name
            subprocess.run(["strip", "-o", stripped, programs.BIN_DIR / name], check=True)
            tar.add(stripped, f"target/release/{name}")
    size = archive.stat().st_size
    if size >= MOST_PACKED_BYTES:
        raise Failure(
            f"{archive} has {size / 1e6:.1f} MB, which is over {MOST_PACKED_BYTES / 1e6:.0f}: "
            "pack a release build"
        )
    print(f"{archive}: {size / 1e6:.1f} MB")


def save_logs(folder: Path, archive: Path) -> None:
    with replacing(archive) as tar:
        for path in logs_under(folder):
            # The programs still run, so a file may grow or go.
            with contextlib.suppress(FileNotFoundError):
                entry = tarfile.TarInfo(f"gpu-check-logs/{path.relative_to(folder)}")
                text = path.read_bytes()
                entry.size, entry.mtime = len(text), int(path.stat().st_mtime)
                tar.addfile(entry, io.BytesIO(text))


def logs_under(folder: Path) -> Iterator[Path]:
    with contextlib.suppress(FileNotFoundError):
        for path in sorted(folder.iterdir()):
            if path.is_dir():
                yield from logs_under(path)
            elif path.suffix in LOG_SUFFIXES or folder.name == "logs":
                yield path


@contextlib.contextmanager
def saving_logs(folder: Path, archive: Path) -> Iterator[None]:
    """Saves all along, so that even SIGKILL loses only the last seconds."""
    is_over = threading.Event()

    def keep_saving() -> None:
        while not is_over.wait(SECONDS_BETWEEN_SAVES):
            save_logs(folder, archive)

    save_logs(folder, archive)
    saver = threading.Thread(target=keep_saving)
    saver.start()
    try:
        yield
    finally:
        is_over.set()
        saver.join()
        save_logs(folder, archive)
