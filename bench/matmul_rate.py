"""For each line that it reads, prints the FLOP/s of large f32 products in PyTorch and in NumPy."""

import json
import sys
import time
from collections.abc import Callable

import numpy as np
import torch

SIZE = 4096
# Long enough to meet the same noise as a training step does.
SECONDS = 1.5


def rate(multiply: Callable[[], object]) -> float:
    started, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started) < SECONDS:
        multiply()
        count += 1
    return 2 * SIZE**3 * count / seconds


def main() -> None:
    left, right, product = (torch.randn(SIZE, SIZE) for _ in range(3))
    for _ in sys.stdin:
        rates = {
            "PyTorch": rate(lambda: torch.mm(left, right, out=product)),
            "NumPy": rate(lambda: np.matmul(left.numpy(), right.numpy(), out=product.numpy())),
        }
        print(json.dumps(rates), flush=True)


if __name__ == "__main__":
    main()
