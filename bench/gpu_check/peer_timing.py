"""How PyTorch's side of the check is timed, and reports."""

import argparse
import json
import sys
import time
import traceback
from collections.abc import Callable

import torch
from torch import Tensor, nn


def report(**results: float) -> None:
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
    a, b = torch.randn(2, size, size, device=device, dtype=best_type(device))
    return 20 * 2 * size**3 / seconds_for(lambda _: a @ b.T, 5, 20, device)


def training_seconds(
    flags: argparse.Namespace, model: nn.Module, loss_of: Callable[[int], Tensor]
) -> float:
    """Of the timed steps, with autocast, clipping and fused AdamW. `loss_of` takes the step."""
    kind = best_type(flags.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, eps=1e-6, fused=True)
    scaler = torch.amp.GradScaler(flags.device, enabled=kind == torch.float16)

    def step(index: int) -> None:
        with torch.autocast(flags.device, kind, enabled=kind != torch.float32):
            loss = loss_of(index)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return seconds_for(step, flags.warm, flags.timed, flags.device)


def report_rates(setups: list[str], token_rate: Callable[[str], float]) -> None:
    """Goes on past a set-up that fails."""
    failed = []
    for setup in setups:
        try:
            report(**{setup: token_rate(setup)})
        except RuntimeError:
            traceback.print_exc()
            failed.append(setup)
    if failed:
        sys.exit(f"these set-ups failed: {', '.join(failed)}")
