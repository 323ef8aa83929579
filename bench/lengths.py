"""The speed table's rows for how a step's time grows with the length, at the same count of tokens."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import training_sides as sides
from goals import Options, Row, alternate
from rotary_models import GLOBAL_EVERY, LLAMA_MINI, MODERNBERT, Shape

TOKENS = 8192
SHORTEST = 512
# ModernBERT repeats its first three layers, which take a seventh of the time.
CASES = {
    "llama_mini": (LLAMA_MINI, [2048, 8192]),
    "3 layers of modernbert_base": (replace(MODERNBERT, layers=GLOBAL_EVERY), [8192]),
}


def operations_a_token(shape: Shape, length: int) -> float:
    return (shape.operations(length) + shape.recomputed_operations(length)) / length


def tokens_a_second(shape: Shape, length: int, options: Options) -> partial[float]:
    folder = options.scratch / f"{shape.arch}-{length}"
    recipe = shape.coord_flags() | {
        "input_file": shape.make_records(options.corpus, folder, length),
        "arch": shape.arch,
        "train_batch_size": TOKENS // length,
        "threads": options.threads,
    }
    return partial(sides.coord_tokens_a_second, options.scratch, recipe, steps=1)


def rows(options: Options) -> Iterator[Row]:
    for name, (shape, lengths) in CASES.items():
        works = {length: f"{name}, time at length {length} over {SHORTEST}" for length in lengths}
        wanted = [length for length in lengths if options.wants(works[length])]
        if not wanted:
            continue
        runs = {str(it): tokens_a_second(shape, it, options) for it in [SHORTEST, *wanted]}
        speeds = alternate(runs, options.rounds)
        for length in wanted:
            pairs = zip(speeds[str(SHORTEST)], speeds[str(length)], strict=True)
            times = [short / long for short, long in pairs]
            growth = operations_a_token(shape, length) / operations_a_token(shape, SHORTEST)
            names = (works[length], "its arithmetic", "times")
            yield Row(*names, 1, times, [growth] * len(times), ceiling=True, details=speeds)
