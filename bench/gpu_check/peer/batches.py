"""The peer's batches. All of a run's have the same shapes, as a CUDA graph needs."""

from pathlib import Path

import programs
import torch
from pytorch_bert import Batch
from torch import Tensor
from torch.nn.functional import pad

from ..session import json_lines

# Rows are rounded up to a multiple of this, which suits the tensor cores.
ROUNDING = 16


def on_device(batch: Batch, device: str) -> Batch:
    return {name: values.to(device) for name, values in batch.items()}


def token_records(shards: Path) -> list[list[int]]:
    files = sorted(shards.glob("*.tfrecord"))
    lines = programs.run(programs.command("shard-tool", "inspect", *files, "--json"))
    return [record["input_ids"] for record in json_lines(lines)]


def full_records(shards: Path) -> Batch:
    """A packed shard's last record is short, and is left out."""
    records = token_records(shards)
    length = max(map(len, records))
    ids = torch.tensor([ids for ids in records if len(ids) == length])
    return {"input_ids": ids, "input_mask": torch.ones_like(ids)}


def balanced(records: Batch, size: int, count: int) -> list[Batch]:
    """Random records, dealt out so that the batches hold nearly equal numbers of tokens.

    Little is then lost by filling each one up to the largest.
    """
    lengths = records["input_mask"].sum(1)
    epochs = -(-size * count // len(lengths))
    drawn = torch.cat([torch.randperm(len(lengths)) for _ in range(epochs)])[: size * count]
    rounds = drawn[lengths[drawn].argsort()].view(size, count)
    rounds[1::2] = rounds[1::2].flip(1)
    return [{name: values[chosen] for name, values in records.items()} for chosen in rounds.T]


def rounded_up(count: int) -> int:
    return count + -count % ROUNDING


def filled(values: Tensor, size: int) -> Tensor:
    return pad(values, (0, size - len(values)))


def unpadded(batches: list[Batch]) -> list[Batch]:
    """Masked records, with each batch's real tokens end to end.

    Filler tokens follow them, in sequences of their own: attention leaves a row unwritten if it is
    in no sequence, and a NaN there would reach the weights' gradients. No sequence is empty, or
    longer than a record.
    """
    length = batches[0]["input_ids"].shape[1]
    counts = [int(batch["input_mask"].sum()) for batch in batches]
    fillers = -(-(max(counts) - min(counts) + ROUNDING) // (length - 1))
    tokens = rounded_up(max(counts) + fillers)
    predictions = rounded_up(max(int((batch["masked_lm_weights"] > 0).sum()) for batch in batches))
    return [unpad(batch, tokens, fillers, predictions) for batch in batches]


def unpad(batch: Batch, tokens: int, fillers: int, predictions: int) -> Batch:
    is_real, is_predicted = batch["input_mask"].bool(), batch["masked_lm_weights"] > 0
    lengths = is_real.sum(1)
    firsts = lengths.cumsum(0) - lengths
    real = int(lengths.sum())
    filler_bounds = real + (tokens - real) * torch.arange(fillers + 1) // fillers
    rows = (batch["masked_lm_positions"] + firsts[:, None])[is_predicted]
    return {
        "ids": filled(batch["input_ids"][is_real], tokens),
        "segments": filled(batch["segment_ids"][is_real], tokens),
        "positions": filled(is_real.nonzero()[:, 1], tokens),
        "cu_seqlens": torch.cat([firsts, filler_bounds]).int(),
        "firsts": firsts,
        "next_sentence": batch["next_sentence_labels"],
        "rows": filled(rows, predictions),
        "labels": filled(batch["masked_lm_ids"][is_predicted], predictions),
        "weights": filled(torch.full(rows.shape, 1 / len(rows)), predictions),
    }


def shifted(batches: list[Batch]) -> list[Batch]:
    """A decoder's records, in which each token but the last predicts the next."""
    records, length = batches[0]["input_ids"].shape
    weights = filled(torch.full((length - 1,), 1 / (records * (length - 1))), length)
    return [
        {"ids": ids, "labels": ids.roll(-1, 1).flatten(), "weights": weights.repeat(records)}
        for ids in (batch["input_ids"] for batch in batches)
    ]
