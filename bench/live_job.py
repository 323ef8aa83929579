"""A job on real workers that is watched and disturbed while it runs."""

import json
import os
import subprocess
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import programs

Line = dict[str, Any]
DEADLINE_SECONDS = 180
SMALL_BERT = {
    "vocab_size": 300,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 32,
    "type_vocab_size": 2,
}
# Until the warm-up ends the rate does not depend on the step count, so the job can end anywhere.
ENDLESS: dict[str, object] = {
    "num_train_steps": 10**8,
    "num_warmup_steps": 10**8,
    "learning_rate": 100,
    "save_checkpoints_steps": 10**8,
}


def small_recipe(folder: Path, shards: int) -> dict[str, object]:
    """The flags of an endless job whose steps take milliseconds."""
    sample, vocabulary = programs.ROOT / "samples" / "sample.txt", folder / "vocab.txt"
    (folder / "bert.json").write_text(json.dumps(SMALL_BERT))
    programs.run(programs.command("shard-tool", "vocab", sample, size=300, output_file=vocabulary))
    sizes = {"max_seq_length": 32, "max_predictions_per_seq": 5, "shards": shards}
    files = {"input_file": sample, "vocab_file": vocabulary, "output_dir": folder / "shards"}
    programs.run(programs.command("shard-tool", "create", **files, **sizes))
    return ENDLESS | {
        "input_file": folder / "shards",
        "bert_config_file": folder / "bert.json",
        "train_batch_size": max(shards, 16),
        "threads": 1,
        # A rate that rose for ever would make a long job diverge.
        "lr_scheduler": "fixed",
        "num_warmup_steps": 100,
        "learning_rate": 1e-4,
    }


def wait_until(what: str, condition: Callable[[], object], poll: float = 0.01) -> None:
    deadline = time.monotonic() + DEADLINE_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"gave up waiting for {what}")
        time.sleep(poll)


def whole_lines(path: Path, tail_bytes: int | None = None) -> list[Line]:
    if not path.exists():
        return []
    with path.open("rb") as file:
        start = max(0, path.stat().st_size - tail_bytes) if tail_bytes else 0
        file.seek(start)
        lines = file.read().split(b"\n")[:-1]
    return [json.loads(line) for line in lines[1 if start else 0 :]]


def fetch(url: str) -> str:
    """Directly, whatever proxy is set."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(url, timeout=DEADLINE_SECONDS) as answer:
        return str(answer.read(), "utf-8")


class Host:
    """A worker with one CPU slot. `prefix` is a command to run it under."""

    def __init__(
        self,
        state_dir: Path,
        keys: Path,
        address: str = "127.0.0.1",
        prefix: Sequence[str] = (),
        **flags: object,
    ) -> None:
        self.state_dir, self.keys, self.address, self.prefix = state_dir, keys, address, prefix
        self.port, self.flags, self.log = 0, flags, state_dir.with_suffix(".log")
        self.start()

    def start(self) -> None:
        flags = {"state_dir": self.state_dir, "keys": self.keys, "cpu_slots": 1} | self.flags
        flags = {name: value for name, value in flags.items() if value is not None}
        words = programs.command("coord-worker", listen=f"{self.address}:{self.port}", **flags)
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                [*self.prefix, *words], stdout=subprocess.PIPE, stderr=log, text=True
            )
        assert self.process.stdout is not None
        with self.process.stdout as output:
            self.port = int(output.readline().split(":")[-1])

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    @property
    def name(self) -> str:
        return f"{self.address}:{self.port}"


class LiveJob:
    """For a `with` block, at whose end no process of it is left."""

    def __init__(self, folder: Path, recipe: dict[str, object], prefix: Sequence[str] = ()) -> None:
        self.folder, self.recipe, self.prefix = folder, recipe, prefix
        self.output_dir, self.keys, self.log = folder / "out", folder / "keys", folder / "log"
        self.hosts: list[Host] = []
        self.flags: dict[str, object] = {}
        # A descriptor for the launch to write to, in place of the log.
        self.output: int | None = None
        self.coordinator: subprocess.Popen[bytes] | None = None
        programs.run(programs.command("coord", "keys", self.keys))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill_coordinator()
        for host in self.hosts:
            host.kill()

    def add_host(
        self, address: str = "127.0.0.1", prefix: Sequence[str] = (), **flags: object
    ) -> Host:
        state_dir = self.folder / f"host-{len(self.hosts)}"
        return self.list_host(Host(state_dir, self.keys, address, prefix, **flags))

    def list_host(self, host: Host) -> Host:
        self.hosts.append(host)
        lines = [f"{host.address} port={host.port}\n" for host in self.hosts]
        (self.folder / "hosts.txt").write_text("".join(lines))
        return self.hosts[-1]

    def launch(self, **flags: object) -> None:
        """A later launch keeps the flags of the earlier ones."""
        self.flags |= flags
        where = {"nodes": self.folder / "hosts.txt", "keys": self.keys}
        flags = self.recipe | where | {"output_dir": self.output_dir} | self.flags
        with self.log.open("ab") as log:
            words = [*self.prefix, *programs.command("coord", "launch", **flags)]
            output = self.output or log
            self.coordinator = subprocess.Popen(words, stdout=output, stderr=output)

    def kill_coordinator(self) -> None:
        if self.coordinator:
            self.coordinator.kill()
            self.coordinator.wait()

    def metrics(self) -> list[Line]:
        return whole_lines(self.output_dir / "metrics.jsonl")

    def last_step(self) -> Line:
        lines = whole_lines(self.output_dir / "metrics.jsonl", tail_bytes=2000)
        return lines[-1] if lines else {"step": 0, "world_size": 0, "time": 0}

    def events(self, kind: str) -> list[Line]:
        return [it for it in whole_lines(self.output_dir / "events.jsonl") if it["event"] == kind]

    def status(self) -> Line:
        path = self.output_dir / "status.json"
        return dict(json.loads(path.read_text())) if path.exists() else {"ranks": []}

    def page(self) -> str:
        shown = programs.run(programs.command("coord", "status", self.output_dir, "--json"))
        return str(json.loads(shown)["page"])

    def pids(self) -> list[int]:
        return [rank["pid"] for rank in self.status()["ranks"]]

    def wait_for(self, what: str, condition: Callable[[], object], poll: float = 0.01) -> None:
        def holds() -> object:
            if self.coordinator is None or self.coordinator.poll() is not None:
                raise RuntimeError(
                    f"the launch ended before {what}:\n{self.log.read_text()[-4000:]}"
                )
            return condition()

        wait_until(what, holds, poll)

    def trains_on(self, ranks: int, without: Sequence[int] = (), steps: int = 3) -> list[int]:
        """Waits until this many ranks have trained for some steps, and returns their process ids."""
        pids: list[int] = []
        since = 0

        def has_trained() -> bool:
            nonlocal pids, since
            now, last = self.pids(), self.last_step()
            if now != pids or last["step"] < since:
                pids, since = now, last["step"]
            is_right = len(pids) == ranks == last["world_size"] and not set(pids) & set(without)
            return is_right and last["step"] >= since + steps

        self.wait_for(f"{ranks} ranks to train", has_trained)
        return pids

    def await_event(self, kind: str, *phrases: str) -> Line:
        def matches() -> list[Line]:
            return [it for it in self.events(kind) if all(p in it["reason"] for p in phrases)]

        self.wait_for(f"{kind} {phrases}", matches)
        return matches()[0]

    def stop(self) -> None:
        assert self.coordinator is not None
        self.coordinator.terminate()
        if self.coordinator.wait(DEADLINE_SECONDS) != 0:
            raise RuntimeError(f"the job did not stop cleanly:\n{self.log.read_text()[-4000:]}")

    def check_same_run(self) -> float:
        """Raises unless one undisturbed rank reads the same batches, and has the same first 100
        losses within 1e-3. Returns their largest relative difference."""
        ours, calm = self.metrics(), self.folder / "calm"
        flags = self.recipe | {"output_dir": calm, "num_train_steps": len(ours), "keys": self.keys}
        programs.run(programs.command("coord", "launch", device="cpu", **flags))
        pairs = list(zip(ours, programs.read_metrics(calm), strict=True))
        for got, wanted in pairs:
            if (got["step"], got["batch_digest"]) != (wanted["step"], wanted["batch_digest"]):
                raise AssertionError(f"{got} is not the batch of {wanted}")
        worst: float = max(abs(got["loss"] / wanted["loss"] - 1) for got, wanted in pairs[:100])
        if worst > 1e-3:
            raise AssertionError(f"the losses differ by {worst}")
        return worst


def footprint(pid: int) -> tuple[float, int]:
    """A process's resident megabytes and open files."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / 1e6, len(os.listdir(f"/proc/{pid}/fd"))
