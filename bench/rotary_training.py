"""The speed table's rows for training Llama and ModernBERT on the CPU, against PyTorch."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from contest import Contest, Work
from goals import Options, Row
from rotary_models import LLAMA_135M, LLAMA_MINI, MODERNBERT, Shape

OF_MATMUL = 0.9


@dataclass(frozen=True)
class Case:
    shape: Shape
    batch: int
    length: int
    steps: int
    over_strongest: float
    is_slow: bool = False
    """Its steps are long enough to even out noise, so it takes a third of the rounds."""

    def __str__(self) -> str:
        return f"{self.shape.arch}, {self.batch} × {self.length}"

    def work(self, options: Options) -> Work:
        shape = self.shape
        folder = options.scratch / f"{shape.arch}-{self.length}"
        recipe = {
            "input_file": shape.make_records(options.corpus, folder, self.length),
            "arch": shape.arch,
            "train_batch_size": self.batch,
            "threads": options.threads,
        }
        sizes = (self.steps, self.length, shape.operations(self.length))
        return Work(str(self), "pytorch_rotary.py", recipe, *sizes, shape.coord_flags())


CASES = [
    Case(LLAMA_MINI, 8, 512, steps=3, over_strongest=1.3),
    Case(LLAMA_135M, 2, 512, steps=1, over_strongest=1.2),
    Case(MODERNBERT, 2, 512, steps=1, over_strongest=1.2),
    Case(MODERNBERT, 1, 4096, steps=1, over_strongest=1.7, is_slow=True),
]


def rows(options: Options) -> Iterator[Row]:
    for case in CASES:
        if options.wants(str(case)):
            rounds = -(-options.rounds // 3) if case.is_slow else options.rounds
            contest = Contest(case.work(options), replace(options, rounds=rounds))
            contest.run(["masked", "compiled"], with_matmul=True)
            yield contest.strongest_row(case.over_strongest)
            yield contest.operations_row(OF_MATMUL)
