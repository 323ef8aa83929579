"""shard-tool against Google's script and cp, and its memory at size.

Each ratio is of whole commands by the clock, taken in one run. It exits with 1 if a goal is missed.
"""

import argparse
import os
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from programs import bert_vocabulary, command

MB = 1_000_000
MAX_MEMORY_MB = 512


@dataclass
class Usage:
    seconds: float
    cpu_seconds: float
    memory_mb: float
    output: str


@dataclass
class Bench:
    corpus: Path
    scratch: Path
    threads: int
    rounds: int
    missed: list[str] = field(default_factory=list)

    @property
    def out(self) -> Path:
        return self.scratch / "out"

    def measure(self, words: list[str], statuses: tuple[int, ...] = (0,)) -> Usage:
        """Runs a command that may write to `out`, which is first removed."""
        remove(self.out)
        os.sync()
        environment = os.environ | {"RAYON_NUM_THREADS": str(self.threads)}
        with tempfile.TemporaryFile("w+") as log:
            start = time.perf_counter()
            process = subprocess.Popen(words, stdout=log, stderr=log, env=environment)
            _, status, used = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
            process.returncode = os.waitstatus_to_exitcode(status)
            log.seek(0)
            output = log.read()
        if process.returncode not in statuses:
            raise RuntimeError(f"{' '.join(words)} failed:\n{output[-2000:]}")
        return Usage(seconds, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / MB, output)

    def medians(self, *commands: list[str]) -> list[Usage]:
        """The middle run of each command, with the commands taking turns."""
        rounds = [[self.measure(words) for words in commands] for _ in range(self.rounds)]
        by_time = [sorted(runs, key=lambda run: run.seconds) for runs in zip(*rounds, strict=True)]
        return [runs[len(runs) // 2] for runs in by_time]

    def text(self, megabytes: float) -> Path:
        """The corpus, repeated and cut to this size at the end of a line."""
        path, text = self.scratch / "text.txt", self.corpus.read_bytes().strip() + b"\n\n"
        copies, rest = divmod(int(megabytes * MB), len(text))
        with path.open("wb") as file:
            for _ in range(copies):
                file.write(text)
            file.write(text[: text.rfind(b"\n", 0, rest) + 1])
        return path

    def create(self, text: Path, **flags: object) -> list[str]:
        return command("shard-tool", "create", **({"input_file": text} | flags))

    def goal(self, name: str, figures: str, is_met: bool) -> None:
        print(f"{name:<44} {figures}{'' if is_met else '   MISSED'}", flush=True)
        if not is_met:
            self.missed.append(name)

    def ratio(self, name: str, ours: Usage, peer_seconds: float, goal: float) -> None:
        ratio = peer_seconds / ours.seconds
        times = (
            f"{ours.seconds:.3f} s ({ours.cpu_seconds:.3f} s of CPU) against {peer_seconds:.3f} s"
        )
        self.goal(name, f"{ratio:7.2f}x (goal {goal}x): {times}", ratio >= goal)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def against_google(bench: Bench, _: argparse.Namespace) -> None:
    """The script's start-up, which is mostly TensorFlow's import, is not held against it."""
    flags = {"vocab_file": bert_vocabulary(), "dupe_factor": 5}

    def script(text: Path) -> Usage:
        given = flags | {"input_file": text, "output_file": bench.out}
        words = [f"--{name}={value}" for name, value in given.items()]
        return bench.measure([sys.executable, "-m", "bert.create_pretraining_data", *words])

    start_up = min(script(bench.text(0.002)).seconds for _ in range(2))
    text = bench.text(7)
    google = script(text)
    print(f"Google's script: {google.seconds:.1f} s, {start_up:.1f} s of it start-up")
    exact, sharded = bench.medians(
        bench.create(text, output_file=bench.out, **flags),
        bench.create(text, output_dir=bench.out, **flags),
    )
    bench.ratio("create --output_file / Google's script", exact, google.seconds - start_up, 100)
    bench.ratio("create --output_dir / Google's script", sharded, google.seconds - start_up, 100)


def against_cp(bench: Bench, arguments: argparse.Namespace) -> None:
    """One file without a manifest, in the page cache: the least parallel case."""
    records = bench.scratch / "records.tfrecord"
    flags = {"vocab_file": bert_vocabulary(), "output_file": records, "dupe_factor": 5}
    bench.measure(bench.create(bench.text(arguments.copy_mb / 10), **flags))
    text = bench.text(arguments.copy_mb)

    def split(path: Path) -> list[str]:
        return command("shard-tool", "split", path, shards=16, output_dir=bench.out)

    def copy(path: Path) -> list[str]:
        return ["cp", str(path), str(bench.out)]

    cp, pieces, verified = bench.medians(
        copy(records), split(records), command("shard-tool", "verify", records)
    )
    bench.ratio("split of records / cp", pieces, cp.seconds, 0.5)
    bench.ratio("verify / cp", verified, cp.seconds, 0.5)
    cp, pieces = bench.medians(copy(text), split(text))
    bench.ratio("split of text / cp", pieces, cp.seconds, 0.5)
    records.unlink()


def at_size(bench: Bench, arguments: argparse.Namespace) -> None:
    """One pass: more passes repeat the same work in the same memory, and only need more disk."""
    flags = {"vocab_file": bert_vocabulary(), "output_dir": bench.out, "dupe_factor": 1}
    seconds_per_mb = []
    for size in arguments.sizes_mb:
        used = bench.measure(bench.create(bench.text(size), **flags))
        seconds_per_mb.append(used.seconds / size)
        figures = (
            f"{used.memory_mb:4.0f} MB, {used.seconds:.1f} s ({used.cpu_seconds:.1f} s of CPU)"
        )
        bench.goal(f"create from {size} MB", figures, used.memory_mb < MAX_MEMORY_MB)
    if len(seconds_per_mb) > 1:
        growth = seconds_per_mb[-1] / seconds_per_mb[0]
        bench.goal("time for each MB, last size / first", f"{growth:.2f} (goal 1.5)", growth < 1.5)


def crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def with_extremes(bench: Bench, _: argparse.Namespace) -> None:
    line, record = bench.scratch / "line.txt", bench.scratch / "huge.tfrecord"
    with line.open("w") as file:
        file.writelines("word " * 1000 for _ in range(100 * MB // 5000))
    length = struct.pack("<Q", 4 << 30)
    crc = crc32c(length)
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    record.write_bytes(length + struct.pack("<I", masked) + b"x" * 100)
    flags = {"vocab_file": bert_vocabulary(), "output_dir": bench.out}
    for name, words in [
        ("a 100 MB line", bench.create(line, **flags)),
        ("a record that claims 4 GB", command("shard-tool", "verify", record)),
    ]:
        used = bench.measure(words, statuses=(0, 1, 2))
        said = used.output.splitlines()[-1].replace(str(bench.scratch), "")
        figures = f"{used.memory_mb:4.0f} MB, {used.seconds:.2f} s: {said}"
        bench.goal(name, figures, used.memory_mb < MAX_MEMORY_MB and used.seconds < 10)
    line.unlink()


PARTS: dict[str, Callable[[Bench, argparse.Namespace], None]] = {
    "create": against_google,
    "copy": against_cp,
    "memory": at_size,
    "extremes": with_extremes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="text with one sentence on each line")
    for name in PARTS:
        parser.add_argument(f"--{name}", action="store_true", help="run this part [default: all]")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--copy-mb", type=int, default=500, help="the size of what is copied")
    parser.add_argument("--sizes-mb", type=int, nargs="+", default=[200, 2000])
    parser.add_argument(
        "--scratch", type=Path, help="a folder with 4.5 times the largest size free"
    )
    arguments = parser.parse_args()
    chosen = [name for name in PARTS if getattr(arguments, name)] or list(PARTS)
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        bench = Bench(arguments.corpus, Path(scratch), arguments.threads, arguments.rounds)
        for name in chosen:
            PARTS[name](bench, arguments)
    sys.exit(1 if bench.missed else 0)


if __name__ == "__main__":
    main()
