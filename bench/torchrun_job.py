"""Runs a peer's script on two torchrun nodes on loopback, tuned for quick recovery."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Self

from live_job import Line, wait_until, whole_lines
from programs import free_port

NODES = 2
TUNED_VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}


def node_command(port: int, is_host: bool, fewest: int = 1) -> list[str]:
    """torchrun on one node, up to its script."""
    tuning = f"last_call_timeout=1,keep_alive_interval=1,is_host={int(is_host)}"
    words = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={fewest}:{NODES}"]
    words += ["--nproc-per-node=1", "--max-restarts=100", "--local-addr=127.0.0.1"]
    words += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--rdzv-id=bench"]
    return [*words, f"--rdzv-conf={tuning}"]


class TorchrunJob:
    """For a `with` block, at whose end no process of it is left."""

    def __init__(self, folder: Path, name: str, fewest: int, **flags: object) -> None:
        """It trains only while it has the `fewest` nodes."""
        self.folder, self.fewest = folder, fewest
        port = free_port()
        script = [str(Path(__file__).with_name(name)), f"--output_dir={folder}"]
        script += [f"--{flag}={value}" for flag, value in flags.items()]
        # Node 0 holds the rendezvous, whose loss torchrun does not survive, so it is never killed.
        self.agents = [self.start_node(port, node == 0, script) for node in range(NODES)]

    def start_node(self, port: int, is_host: bool, script: list[str]) -> subprocess.Popen[bytes]:
        words = [*node_command(port, is_host, self.fewest), *script]
        with (self.folder / "torchrun.log").open("ab") as log:
            return subprocess.Popen(words, env=os.environ | TUNED_VARIABLES, stdout=log, stderr=log)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for node in range(NODES):
            self.kill_node(node)

    def metrics(self) -> list[Line]:
        """In the order in which they were computed, repeats included."""
        return whole_lines(self.folder / "metrics.jsonl")

    def trainers(self, node: int) -> list[int]:
        tasks = Path(f"/proc/{self.agents[node].pid}/task").glob("*/children")
        return [int(pid) for children in tasks for pid in children.read_text().split()]

    def kill_trainer(self, node: int) -> None:
        for pid in self.trainers(node):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)

    def kill_node(self, node: int) -> None:
        agent = self.agents[node]
        if agent.poll() is None:
            # Stopped first, so that it starts no trainer in place of the one that is killed.
            agent.send_signal(signal.SIGSTOP)
            self.kill_trainer(node)
            agent.kill()
            agent.wait()

    def await_steps(self, ranks: int, at_least: int = 0, after: float = 0) -> None:
        def has_trained() -> bool:
            lines = [it for it in self.metrics() if it["time"] > after][-3:]
            is_steady = [it["world_size"] for it in lines] == [ranks] * 3
            return is_steady and lines[-1]["step"] >= at_least

        wait_until("torchrun to train", has_trained, poll=0.2)
