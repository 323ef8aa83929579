"""PyTorch's side of the check. It prints its results as lines of JSON, as it gets them."""

import argparse
import json
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import pytorch_bert
import torch
from pytorch_bert import Batch, Losses
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import BertConfig, BertForPreTraining

from . import peer_decoder
from .peer_timing import matmul_rate, report, report_rates, training_seconds

# A batch on the device, with the rows and labels of its predictions.
Prepared = tuple[Batch, Tensor, Tensor]


def build(flags: argparse.Namespace, **changes: object) -> BertForPreTraining:
    # Hugging Face's name for the same function that PyTorch has one kernel for.
    settings = json.loads(flags.config.read_text()) | {"hidden_act": "gelu_pytorch_tanh"} | changes
    with torch.device(flags.device):
        return BertForPreTraining(BertConfig(**settings, attn_implementation="sdpa")).train()


def prepare(batch: Batch, device: str) -> Prepared:
    rows, labels = (values.to(device) for values in pytorch_bert.masked_rows(batch))
    return {name: values.to(device) for name, values in batch.items()}, rows, labels


def parity(flags: argparse.Namespace) -> None:
    """Saves a model for coord to start from, and trains it in f32 with Google's optimizer."""
    # Hugging Face gives the padding token's embedding no gradient; Google's BERT and ours do.
    model = build(flags, hidden_dropout_prob=0, attention_probs_dropout_prob=0, pad_token_id=None)
    # Biases and gains start at 0 and 1, where a mistake in using them would not show.
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.05)
    model.save_pretrained(flags.save_to)
    batch = prepare(pytorch_bert.read_records(flags.shards), flags.device)
    update = pytorch_bert.google_adam(model)
    for completed in range(flags.num_train_steps):
        loss = torch.add(*pytorch_bert.plain_losses(model, *batch))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        report(loss=loss.item(), grad_norm=norm.item())
        schedule = (completed, flags.num_warmup_steps, flags.num_train_steps)
        update(pytorch_bert.google_rate(flags.learning_rate, *schedule))
        model.zero_grad()


def compiled(model: BertForPreTraining, how: str) -> Callable[..., Losses]:
    if how == "whole":
        whole: Callable[..., Losses] = torch.compile(pytorch_bert.masked_losses)
        return whole
    # The layers share one compilation, which takes a fraction of the time.
    for part in [model.bert.embeddings, *model.bert.encoder.layer]:
        part.compile()

    def heads(hidden: Tensor, pooled: Tensor, rows: Tensor, *labels: Tensor) -> Losses:
        logits, pair_logits = model.cls(hidden.flatten(0, 1)[rows], pooled)
        return cross_entropy(logits, labels[0]), cross_entropy(pair_logits, labels[1])

    compiled_heads = torch.compile(heads)
    return lambda _, batch, rows, labels: compiled_heads(
        *pytorch_bert.encode(model, batch), rows, labels, batch["next_sentence_labels"][:, 0]
    )


def token_rate(flags: argparse.Namespace, setup: str, batches: list[Prepared]) -> float:
    model = build(flags)
    tokens = sum(int(batch["input_mask"].sum()) for batch, _, _ in batches[flags.warm :])
    losses = pytorch_bert.plain_losses if setup == "plain" else pytorch_bert.masked_losses
    if setup == "compiled":
        losses = compiled(model, flags.compile)

    def loss_of(index: int) -> Tensor:
        batch, rows, labels = batches[index]
        if setup != "plain":
            # Given a mask of two dimensions, Hugging Face waits for the device to inspect it.
            batch = batch | {"input_mask": batch["input_mask"].bool()[:, None, None, :]}
        for varying in (rows, labels):
            torch._dynamo.maybe_mark_dynamic(varying, 0)
        return torch.add(*losses(model, batch, rows, labels))

    return tokens / training_seconds(flags, model, loss_of)


def speed(flags: argparse.Namespace) -> None:
    """The batches are on the device beforehand, so the peer pays nothing for its input."""
    report(matmul=matmul_rate(flags.matmul_size, flags.device))
    records = pytorch_bert.read_records(flags.shards)
    if len(records["input_ids"]) <= flags.batch:
        sys.exit("the text is too short for a batch: give a longer --corpus")
    drawn = islice(pytorch_bert.shuffled_batches(records, flags.batch), flags.warm + flags.timed)
    batches = [prepare(batch, flags.device) for batch in drawn]
    report_rates(["plain", "eager", "compiled"], lambda setup: token_rate(flags, setup, batches))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = {"parity": parity, "speed": speed}
    tasks |= {"decoder_parity": peer_decoder.parity, "decoder_speed": peer_decoder.speed}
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
