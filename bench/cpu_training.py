"""The speed table's rows for training BERT on the CPU, against PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from contest import Contest, Work
from goals import Options, Row
from training_sides import Records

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

    def work(self, options: Options) -> Work:
        model = self.model
        records = Records.make(options.corpus, options.scratch / str(self), self.length)
        recipe = {
            "input_file": records.folder,
            "arch": model.arch,
            "train_batch_size": self.batch,
            "precision": self.precision,
            "threads": options.threads,
        }
        sizes = (records.mean_tokens(), records.mean_operations(model.layers, model.hidden))
        return Work(str(self), "pytorch_bert.py", recipe, model.steps, *sizes)


def f32_rows(case: Case, options: Options) -> Iterator[Row]:
    model = case.model
    contest = Contest(case.work(options), options)
    contest.run(["masked", "compiled", "plain"], with_matmul=model == BASE)
    yield contest.strongest_row(model.over_strongest)
    yield contest.speed_row("plain", model.over_plain)
    if model == BASE:
        yield contest.operations_row(OF_MATMUL)
    yield contest.memory_row(OF_MEMORY)


def bf16_row(case: Case, options: Options) -> Row:
    peer = "PyTorch with autocast"
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text():
        return Row(
            str(case), peer, "seq/s", OVER_AUTOCAST, absent="the processor lacks AVX512-BF16"
        )
    contest = Contest(case.work(options), options)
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
        contest = Contest(case.work(options), options)
        contest.weigh_uncompiled()
        yield contest.memory_row(OF_MEMORY)
    for case in [Case(model, 128, "bf16") for model in [MINI, BASE]]:
        if options.wants(str(case)):
            yield bf16_row(case, options)
