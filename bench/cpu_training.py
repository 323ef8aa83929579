"""The speed table's rows for training on the CPU, against PyTorch on the same records and threads."""

import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import programs
import training_sides as sides
from goals import Options, Row, alternate

SETUPS = {"plain": "plain Hugging Face", "masked": "PyTorch", "compiled": "PyTorch, compiled"}
OVER_AUTOCAST = 1.5
OF_MATMUL = 0.85
OF_MEMORY = 0.6


@dataclass(frozen=True)
class Model:
    arch: str
    layers: int
    hidden: int
    tokens: int
    """In a batch, with padding."""
    steps: int
    """That are timed in a round. The slowest peer takes one."""
    over_strongest: float
    over_plain: float


MINI = Model("bert_mini", 4, 256, tokens=4096, steps=3, over_strongest=1.8, over_plain=5)
BASE = Model("bert_base", 12, 768, tokens=1024, steps=2, over_strongest=1.5, over_plain=2)


@dataclass(frozen=True)
class Case:
    model: Model
    length: int
    precision: str = "f32"

    @property
    def batch(self) -> int:
        return self.model.tokens // self.length

    def __str__(self) -> str:
        return f"{self.model.arch}, {self.batch} × {self.length}, {self.precision}"


class Contest:
    """Measures one case. Speeds are in sequences a second, with a figure for each round."""

    def __init__(self, case: Case, options: Options) -> None:
        self.case, self.options = case, options
        self.records = sides.Records.make(options.corpus, options.scratch / str(case), case.length)
        self.recipe = {
            "input_file": self.records.folder,
            "arch": case.model.arch,
            "train_batch_size": case.batch,
            "precision": case.precision,
            "threads": options.threads,
        }
        self.matmul_rates: list[dict[str, float]] = []

    def run(self, setups: list[str], with_matmul: bool) -> None:
        with ExitStack() as stack:
            start = stack.enter_context
            peers = {setup: start(sides.start_pytorch(setup, self.recipe)) for setup in setups}
            matmul = None
            if with_matmul:
                matmul = start(sides.Peer("matmul_rate.py", self.options.threads))
                matmul.ask()
            runs: dict[str, Callable[[], float]] = {"coord": partial(self.time_coord, matmul)}
            for setup, peer in peers.items():
                # It holds compilation, and the first touches of memory.
                peer.step_seconds(1)
                steps = 1 if setup == "plain" else self.case.model.steps
                runs[setup] = partial(self.time_peer, peer, steps)
            self.speeds = alternate(runs, self.options.rounds)
            self.peaks = {
                setup: programs.megabytes(peer.process.pid, "VmHWM")
                for setup, peer in peers.items()
            }

    def time_peer(self, peer: sides.Peer, steps: int) -> float:
        return self.case.batch / peer.step_seconds(steps)

    def time_coord(self, matmul: sides.Peer | None) -> float:
        """Its steps take time by the token, so a few batches' luck with padding is divided out."""
        rate = sides.coord_tokens_a_second(self.options.scratch, self.recipe, self.case.model.steps)
        if matmul:
            self.matmul_rates.append(matmul.ask())
        return rate / self.records.mean_tokens()

    def speed_row(self, setup: str, goal: float) -> Row:
        ours, theirs = self.speeds["coord"], self.speeds[setup]
        return Row(str(self.case), SETUPS[setup], "seq/s", goal, ours, theirs, details=self.speeds)

    def strongest_row(self, goal: float) -> Row:
        fastest = max(["masked", "compiled"], key=lambda it: statistics.median(self.speeds[it]))
        return self.speed_row(fastest, goal)

    def operations_row(self) -> Row:
        model, rounds = self.case.model, self.matmul_rates
        operations = self.records.mean_operations(model.layers, model.hidden)
        rates = {library: [each[library] / 1e9 for each in rounds] for library in rounds[0]}
        best = max(rates, key=lambda library: statistics.median(rates[library]))
        ours = [speed * operations / 1e9 for speed in self.speeds["coord"]]
        names = (f"{self.case}: useful work", f"a large product in {best}", "GFLOP/s")
        return Row(*names, OF_MATMUL, ours, rates[best], percent=True, details=rates)

    def weigh_uncompiled(self) -> None:
        with sides.start_pytorch("masked", self.recipe) as peer:
            # The first step has no moments yet.
            peer.step_seconds(2)
            self.peaks = {"masked": programs.megabytes(peer.process.pid, "VmHWM")}

    def memory_row(self) -> Row:
        leanest = min(self.peaks, key=self.peaks.__getitem__)
        ours = [sides.coord_peak_megabytes(self.options.scratch, self.recipe)]
        names = (f"{self.case}: peak memory", SETUPS[leanest], "MB")
        return Row(*names, OF_MEMORY, ours, [self.peaks[leanest]], ceiling=True, details=self.peaks)


def f32_rows(case: Case, options: Options) -> Iterator[Row]:
    contest, model = Contest(case, options), case.model
    contest.run(["masked", "compiled", "plain"], with_matmul=model == BASE)
    yield contest.strongest_row(model.over_strongest)
    yield contest.speed_row("plain", model.over_plain)
    if model == BASE:
        yield contest.operations_row()
    yield contest.memory_row()


def bf16_row(case: Case, options: Options) -> Row:
    peer = "PyTorch with autocast"
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        return Row(
            str(case), peer, "seq/s", OVER_AUTOCAST, absent="the processor lacks AVX512-BF16"
        )
    contest = Contest(case, options)
    contest.run(["masked", "compiled"], with_matmul=False)
    row = contest.strongest_row(OVER_AUTOCAST)
    return replace(row, peer=row.peer.replace("PyTorch", peer))


def rows(options: Options) -> Iterator[Row]:
    for case in [Case(model, length) for model in [MINI, BASE] for length in [128, 512]]:
        if options.wants(str(case)):
            yield from f32_rows(case, options)
    # Google's batch, which is too slow to time.
    case = Case(replace(BASE, tokens=4096), 128)
    if options.wants(str(case)):
        contest = Contest(case, options)
        contest.weigh_uncompiled()
        yield contest.memory_row()
    for case in [Case(model, 128, "bf16") for model in [MINI, BASE]]:
        if options.wants(str(case)):
            yield bf16_row(case, options)
