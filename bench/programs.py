"""Runs coord's programs for the benchmarks, and makes the shards that both sides train on."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

ROOT = Path(__file__).resolve().parent.parent
BIN_DIR = Path(os.environ.get("COORD_BIN_DIR", ROOT / "target" / "release")).resolve()


def command(program: str, *args: object, **flags: object) -> list[str]:
    words = [*map(str, args), *(f"--{name}={value}" for name, value in flags.items())]
    return [str(BIN_DIR / program), *words]


def run(words: list[str]) -> str:
    """The command's standard output. Its progress is shown only if it fails."""
    done = subprocess.run(words, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise RuntimeError(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


def emulator_libraries() -> str:
    """A folder for LD_LIBRARY_PATH with the stand-ins for CUDA 13, which are built if need be."""
    return run(["sh", f"{ROOT}/tests/emulator/build", f"{ROOT}/target/tmp"]).strip() + "/cuda-13"


def bert_vocabulary() -> Path:
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download("google-bert/bert-base-uncased", "vocab.txt"))


def make_shards(corpus: Path, folder: Path, length: int, dupe_factor: int) -> Path:
    run(
        command(
            "shard-tool",
            "create",
            input_file=corpus,
            vocab_file=bert_vocabulary(),
            output_dir=folder,
            shards=8,
            max_seq_length=length,
            max_predictions_per_seq=-(-length * 15 // 100),
            dupe_factor=dupe_factor,
        )
    )
    return folder


def read_metrics(job: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (job / "metrics.jsonl").read_text().splitlines()]


def megabytes(pid: int, field: str) -> float:
    """A process's resident memory: VmRSS now, or VmHWM at its peak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split(f"{field}:")[1].split()[0]) * 1024 / 1e6


def train_with_pytorch(**flags: object) -> list[dict[str, Any]]:
    """Runs pytorch_bert.py in a process of its own, and returns its metrics."""
    script = str(Path(__file__).with_name("pytorch_bert.py"))
    output = run([sys.executable, script, *(f"--{name}={value}" for name, value in flags.items())])
    return [json.loads(line) for line in output.splitlines()]


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


class Worker:
    """A coord-worker with CPU slots on a free loopback port, for a `with` block."""

    def __init__(
        self, state_dir: Path, slots: int = 1, environment: dict[str, str] | None = None
    ) -> None:
        words = command("coord-worker", listen="127.0.0.1:0", state_dir=state_dir, cpu_slots=slots)
        self.process = subprocess.Popen(
            words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=environment
        )
        assert self.process.stdout is not None
        self.hosts_line = f"127.0.0.1 port={int(self.process.stdout.readline().split(':')[-1])}\n"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        self.process.communicate()
