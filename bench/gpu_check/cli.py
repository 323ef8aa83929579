"""Checks the CUDA backend on this machine's GPUs. It needs no Rust toolchain and no network.

It goes on past failures, prints a summary last, and exits 1 if anything failed.
"""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import programs

from . import correctness, speed
from .session import Session

MODES = ["correctness", "speed"]
PROGRAMS = ["coord", "coord-worker", "shard-tool"]
# With the time to end what is still running, that is under eight minutes.
SECONDS = 460


def parse(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Any other flags go to `coord launch`, and replace the model and the length of the "
        "correctness check's small jobs. Name BIN_DIR before them.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("mode", choices=MODES, help="correctness, if it is left out before BIN_DIR")
    add("bin_dir", nargs="?", type=Path, default=programs.BIN_DIR, metavar="BIN_DIR")
    add("--seconds", type=float, default=SECONDS, help="the time budget [%(default)s]")
    add("--only", default="", metavar="REGEX", help="run the checks whose names match")
    add("--corpus", type=Path, help="text with one sentence a line [made from the sample]")
    add("--python", default=sys.executable, help="a Python with PyTorch and transformers")
    add("--peer_device", choices=["cuda", "cpu"], default="cuda", help="where PyTorch runs")
    add("--whole_graph", action="store_true", help="compile PyTorch's model whole, not by layer")
    add("--small", action="store_true", help="tiny sizes, to try the check itself")
    if words and words[0] not in MODES and Path(words[0]).is_dir():
        words = ["correctness", *words]
    flags, launch_flags = parser.parse_known_args(words)
    if launch_flags and flags.mode == "speed":
        parser.error(f"unknown flags: {' '.join(launch_flags)}")
    if missing := [name for name in PROGRAMS if not (flags.bin_dir / name).is_file()]:
        parser.error(f"{flags.bin_dir} lacks {', '.join(missing)}: name the built programs' folder")
    if flags.corpus and not flags.corpus.is_file():
        parser.error(f"--corpus: there is no file {flags.corpus}")
    return flags, launch_flags


def main(words: list[str]) -> int:
    flags, launch_flags = parse(words)
    programs.BIN_DIR = flags.bin_dir.resolve()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    session = Session(Path(tempfile.mkdtemp(prefix="gpu-check-")), flags)
    try:
        if flags.mode == "speed":
            speed.run(session)
        else:
            correctness.run(session, launch_flags)
    finally:
        session.end_all()
    if not session.summarise():
        print(f"the logs and jobs are kept in {session.folder}")
        return 1
    shutil.rmtree(session.folder)
    return 0
