"""How PyTorch's side of the check is timed, and reports."""

import json
import time
from collections.abc import Callable

import torch


def report(**results: float | str) -> None:
    print(json.dumps(results), flush=True)


def seconds_for(work: Callable[[int], object], warm: int, timed: int, device: str) -> float:
    """The host waits for the device only before and after the timed rounds."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    for index in range(warm):
        work(index)
    wait()
    started = time.perf_counter()
    for index in range(warm, warm + timed):
        work(index)
    wait()
    return time.perf_counter() - started


def best_type(device: str) -> torch.dtype:
    """What `--precision auto` picks."""
    major = torch.cuda.get_device_capability()[0] if device == "cuda" else 0
    return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32


def matmul_rate(size: int, device: str) -> float:
    """The best of ten rounds, so that a card whose clock is still rising eases no goal."""
    a, b = torch.randn(2, size, size, device=device, dtype=best_type(device))
    return 20 * 2 * size**3 / min(seconds_for(lambda _: a @ b.T, 5, 20, device) for _ in range(10))
