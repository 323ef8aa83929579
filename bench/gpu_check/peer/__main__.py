"""PyTorch's side of the check. It prints its results as lines of JSON, as it gets them."""

import argparse
from pathlib import Path

import torch

from . import parity, speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = {"parity": parity.bert, "decoder_parity": parity.decoder, "speed": speed.run}
    parser.add_argument("task", choices=tasks)
    for kind, names in [
        (str, "device compile"),
        (Path, "shards config save_to"),
        (int, "batch warm timed matmul_size num_train_steps num_warmup_steps end_token"),
        (float, "learning_rate"),
    ]:
        for name in names.split():
            parser.add_argument(f"--{name}", type=kind)
    flags = parser.parse_args()
    torch.manual_seed(1)
    tasks[flags.task](flags)


if __name__ == "__main__":
    main()
