"""Times coord and PyTorch in turn on the same records and threads, and makes rows of the times."""

import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import programs
import training_sides as sides
from goals import Options, Row, alternate

SETUPS = {"plain": "plain Hugging Face", "masked": "PyTorch", "compiled": "PyTorch, compiled"}


@dataclass(frozen=True)
class Work:
    name: str
    script: str
    """The peer."""
    recipe: Mapping[str, Any]
    """The flags that both sides take."""
    steps: int
    """That are timed in a round. The slowest peer takes one."""
    tokens: float
    """In a record, on average and without padding."""
    operations: float
    """That a record needs."""
    coord_flags: Mapping[str, Any] = field(default_factory=dict)

    @property
    def coord_recipe(self) -> dict[str, Any]:
        return {**self.recipe, **self.coord_flags}


class Contest:
    """Speeds are in sequences a second, with a figure for each round."""

    def __init__(self, work: Work, options: Options) -> None:
        self.work = work
        self.options = options
        self.matmul_rates: list[dict[str, float]] = []

    def start_peer(self, setup: str) -> sides.Peer:
        return sides.start_pytorch(self.work.script, setup, self.work.recipe)

    def run(self, setups: list[str], with_matmul: bool) -> None:
        with ExitStack() as stack:
            start = stack.enter_context
            peers = {setup: start(self.start_peer(setup)) for setup in setups}
            matmul = None
            if with_matmul:
                matmul = start(sides.Peer("matmul_rate.py", self.options.threads))
                matmul.ask()
            runs: dict[str, Callable[[], float]] = {"coord": partial(self.time_coord, matmul)}
            for setup, peer in peers.items():
                # It holds compilation, and the first touches of memory.
                peer.step_seconds(1)
                steps = 1 if setup == "plain" else self.work.steps
                runs[setup] = partial(self.time_peer, peer, steps)
            self.speeds = alternate(runs, self.options.rounds)
            self.peaks = {
                setup: programs.megabytes(peer.process.pid, "VmHWM")
                for setup, peer in peers.items()
            }

    def time_peer(self, peer: sides.Peer, steps: int) -> float:
        return float(self.work.recipe["train_batch_size"] / peer.step_seconds(steps))

    def time_coord(self, matmul: sides.Peer | None) -> float:
        """Its steps take time by the token, so a few batches' luck with padding is divided out."""
        work = self.work
        rate = sides.coord_tokens_a_second(self.options.scratch, work.coord_recipe, work.steps)
        if matmul:
            self.matmul_rates.append(matmul.ask())
        return rate / work.tokens

    def speed_row(self, setup: str, goal: float) -> Row:
        names = (self.work.name, SETUPS[setup], "seq/s")
        return Row(*names, goal, self.speeds["coord"], self.speeds[setup], details=self.speeds)

    def strongest_row(self, goal: float) -> Row:
        fastest = max(["masked", "compiled"], key=lambda it: statistics.median(self.speeds[it]))
        return self.speed_row(fastest, goal)

    def operations_row(self, goal: float) -> Row:
        rounds = self.matmul_rates
        rates = {library: [each[library] / 1e9 for each in rounds] for library in rounds[0]}
        best = max(rates, key=lambda library: statistics.median(rates[library]))
        ours = [speed * self.work.operations / 1e9 for speed in self.speeds["coord"]]
        names = (f"{self.work.name}: useful work", f"a large product in {best}", "GFLOP/s")
        return Row(*names, goal, ours, rates[best], percent=True, details=rates)

    def weigh_uncompiled(self) -> None:
        with self.start_peer("masked") as peer:
            # The first step has no moments yet.
            peer.step_seconds(2)
            self.peaks = {"masked": programs.megabytes(peer.process.pid, "VmHWM")}

    def memory_row(self, goal: float) -> Row:
        leanest = min(self.peaks, key=self.peaks.__getitem__)
        ours = [sides.coord_peak_megabytes(self.options.scratch, self.work.coord_recipe)]
        names = (f"{self.work.name}: peak memory", SETUPS[leanest], "MB")
        return Row(*names, goal, ours, [self.peaks[leanest]], ceiling=True, details=self.peaks)
