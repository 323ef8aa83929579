"""Trains bert_tiny for thousands of steps, through two workers and in PyTorch, and compares losses.

Both use the same records, optimizer and schedule. First weights, order and dropout are their own.
"""

import argparse
import statistics
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import programs

LENGTH = 64
TOLERANCE = 0.03
WINDOWS = 10


def train_with_coord(folder: Path, recipe: dict[str, object]) -> list[dict[str, Any]]:
    hosts, job = folder / "hosts.txt", folder / "job"
    with programs.Worker(folder / "a") as first, programs.Worker(folder / "b") as second:
        hosts.write_text(first.hosts_line + second.hosts_line)
        programs.run(programs.command("coord", "launch", nodes=hosts, output_dir=job, **recipe))
    return programs.read_metrics(job)


def window_means(metrics: list[dict[str, Any]]) -> list[float]:
    losses, size = [step["masked_lm_loss"] for step in metrics], len(metrics) // WINDOWS
    return [statistics.mean(losses[index * size : (index + 1) * size]) for index in range(WINDOWS)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="text with one sentence a line")
    parser.add_argument("--steps", type=int, default=5000)
    flags = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        folder = Path(scratch)
        recipe: dict[str, object] = {
            "input_file": programs.make_shards(flags.corpus, folder / "shards", LENGTH, 5),
            "arch": "bert_tiny",
            "train_batch_size": 32,
            "learning_rate": 1e-3,
            "num_train_steps": flags.steps,
            "num_warmup_steps": flags.steps // 10,
            "threads": 1,
        }
        peer = pool.submit(programs.train_with_pytorch, optimizer="google", **recipe)
        ours, theirs = window_means(train_with_coord(folder, recipe)), window_means(peer.result())

    print("| mean masked-LM loss up to step | coord | PyTorch |\n|---|---|---|")
    for index, (our_loss, their_loss) in enumerate(zip(ours, theirs, strict=True), start=1):
        print(f"| {index * (flags.steps // WINDOWS)} | {our_loss:.3f} | {their_loss:.3f} |")
    gap = ours[-1] / theirs[-1] - 1
    print(f"\nThe last windows differ by {gap:+.1%}; the goal is within {TOLERANCE:.0%}.")
    raise SystemExit(0 if abs(gap) <= TOLERANCE else 1)


if __name__ == "__main__":
    main()
