"""Checks the GPU backends on this machine. It needs no Rust toolchain and no network.

It goes on past failures, prints a summary last, and exits 1 if anything failed. Its logs go into one
archive. `pack` makes an archive of all that another machine needs to run it.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import programs

from . import archives, correctness, goals, memory, paths, speed, wgpu
from .archives import PROGRAMS
from .processes import Failure
from .session import Session

MODES = ["correctness", *goals.CASES, "memory", "paths", "wgpu", "pack"]
ENDING_SIGNALS = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]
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
    add("--archive", type=Path, help="where to write [gpu-check-MODE.tar.gz]")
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
    if launch_flags and flags.mode != "correctness":
        parser.error(f"unknown flags: {' '.join(launch_flags)}")
    if missing := [name for name in PROGRAMS if not (flags.bin_dir / name).is_file()]:
        parser.error(f"{flags.bin_dir} lacks {', '.join(missing)}: name the built programs' folder")
    if flags.corpus and not flags.corpus.is_file():
        parser.error(f"--corpus: there is no file {flags.corpus}")
    flags.archive = flags.archive or Path(f"gpu-check-{flags.mode}.tar.gz")
    if flags.archive.is_dir() or not os.access(flags.archive.parent, os.W_OK):
        parser.error(f"cannot write {flags.archive}: name another file with --archive")
    return flags, launch_flags


def check(session: Session, launch_flags: list[str]) -> bool:
    try:
        if session.flags.mode == "correctness":
            correctness.run(session, launch_flags)
        else:
            others = {"memory": memory.run, "paths": paths.run, "wgpu": wgpu.run}
            others.get(session.flags.mode, speed.run)(session)
    except KeyboardInterrupt:
        session.verdicts.append(("FAILED", "FAILED  the check was cut short"))
    finally:
        # Another signal must not cost the logs.
        for ending in ENDING_SIGNALS:
            signal.signal(ending, signal.SIG_IGN)
        session.end_all()
    return session.summarise()


def main(words: list[str]) -> int:
    flags, launch_flags = parse(words)
    programs.BIN_DIR = flags.bin_dir.resolve()
    for ending in ENDING_SIGNALS:
        signal.signal(ending, signal.default_int_handler)
    if flags.mode == "pack":
        try:
            archives.pack(flags.archive)
        except Failure as reason:
            sys.exit(str(reason))
        return 0
    session = Session(Path(tempfile.mkdtemp(prefix="gpu-check-")), flags)
    with archives.saving_logs(session.folder, flags.archive):
        is_well = check(session, launch_flags)
    shutil.rmtree(session.folder)
    print(f"the logs are in {flags.archive}", file=sys.stderr)
    return 0 if is_well else 1
