"""The peer for recovery: BERT under torchrun with DDP and Gloo, resuming from its last checkpoint.

Rank 0 appends a JSON line to `metrics.jsonl` for each step.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path

import pytorch_bert
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def append(path: Path, **line: object) -> None:
    with path.open("a") as file:
        file.write(json.dumps(line) + "\n")


def train(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, flags: argparse.Namespace, step: int
) -> Iterator[int]:
    """Goes on from `step` for ever, and yields each step that it has finished."""
    rank, world_size = dist.get_rank(), dist.get_world_size()
    records = torch.load(flags.records, mmap=True)
    while True:
        first = step * flags.train_batch_size
        chosen = torch.arange(first + rank, first + flags.train_batch_size, world_size)
        batch = {name: values[chosen % len(values)] for name, values in records.items()}
        model(batch, *pytorch_bert.masked_rows(batch)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        step += 1
        if rank == 0:
            line = {"step": step, "time": time.time(), "world_size": world_size}
            append(flags.output_dir / "metrics.jsonl", **line)
        yield step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--output_dir", type=Path, required=True)
    parser.add_argument("--arch", required=True)
    parser.add_argument("--train_batch_size", type=int, required=True)
    parser.add_argument("--save_checkpoints_steps", type=int, required=True)
    flags = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = pytorch_bert.build(flags.arch)
    # DDP sees only the work that goes through `forward`.
    model.forward = lambda *batch: sum(pytorch_bert.masked_losses(model, *batch))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, eps=1e-6, fused=True)
    checkpoint, done = flags.output_dir / "checkpoint.pt", 0
    if checkpoint.exists():
        done, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    replica = DistributedDataParallel(model, gradient_as_bucket_view=True)
    for step in train(replica, optimizer, flags, done):
        if rank == 0 and step % flags.save_checkpoints_steps == 0:
            draft = checkpoint.with_suffix(".draft")
            torch.save((step, model.state_dict(), optimizer.state_dict()), draft)
            draft.replace(checkpoint)


if __name__ == "__main__":
    main()
