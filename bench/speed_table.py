"""Measures coord against its peers on the CPU and prints each goal; exits with 1 if one is missed."""

import argparse
import importlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import programs
import speed_plot
from goals import HEADER, Options, Row

# The module that measures each part.
PARTS = {
    "training": "cpu_training",
    "rotary": "rotary_training",
    "lengths": "lengths",
    "all-reduce": "all_reduce",
    "scaling": "scaling",
    "sharding": "sharding",
    "decoding": "decoding",
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bench/speed", description=__doc__)
    add = parser.add_argument
    add("corpus", type=Path, help="some megabytes of text, with one sentence on each line")
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    add("--only", nargs="+", default=[], metavar="WORD", help="the work that has all these words")
    add("--threads", type=positive, default=len(os.sched_getaffinity(0)))
    add("--rounds", type=positive, default=3)
    add("--json", type=Path, metavar="FILE", help="write every round's figures")
    add("--plot", type=Path, metavar="FILE", help="draw the rows as SVG")
    add("--check_flags", action="store_true", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if not flags.corpus.is_file():
        parser.error(f"{flags.corpus} is not a file")
    for path in filter(None, [flags.json, flags.plot]):
        if not path.parent.is_dir():
            parser.error(f"cannot write {path}: there is no folder {path.parent}")
    return flags


def build(parts: list[str]) -> None:
    """Unless COORD_BIN_DIR says where the programs are."""
    if "COORD_BIN_DIR" in os.environ:
        return
    modules = [importlib.import_module(PARTS[part]) for part in parts]
    targets = [word for module in modules for word in getattr(module, "CARGO_TARGETS", [])]
    words = ["cargo", "build", "--release", "--locked", "--bins", *targets]
    subprocess.run(words, cwd=programs.ROOT, check=True)


def processor() -> str:
    found = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "cpu family" not in found:
        return platform.machine()
    return f"{found['model name']} (family {found['cpu family']}, model {found['model']})"


def measure(flags: argparse.Namespace) -> Iterator[Row]:
    for part in flags.parts:
        with tempfile.TemporaryDirectory() as scratch:
            options = Options(flags.corpus, Path(scratch), flags.threads, flags.rounds, flags.only)
            yield from importlib.import_module(PARTS[part]).rows(options)


def main() -> int:
    flags, rows = parse(), []
    if flags.check_flags:
        return 0
    build(flags.parts)
    machine = f"{processor()}, {flags.threads} threads, {flags.rounds} rounds"
    print(f"{machine}\n\n{HEADER}", flush=True)
    for row in measure(flags):
        print(row.markdown(), flush=True)
        rows.append(row)
        # After each row, so that a run that is cut short keeps what it has.
        if flags.json:
            figures = {"machine": machine, "rows": [asdict(row) for row in rows]}
            flags.json.write_text(json.dumps(figures, indent=1) + "\n")
        if flags.plot:
            flags.plot.write_text(speed_plot.draw(machine, rows))
    if not rows:
        print(f"error: no work has all of the words {flags.only}", file=sys.stderr)
        return 2
    return int(any(row.is_missed() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
