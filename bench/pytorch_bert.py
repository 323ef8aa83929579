"""The peer: pre-trains Hugging Face's BERT in PyTorch on coord's shards.

It prints one JSON line of metrics for each step, as coord does.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import programs
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import BertConfig, BertForPreTraining

Batch = dict[str, Tensor]
Losses = tuple[Tensor, Tensor]
# Layers and hidden size; a head is 64 wide.
ARCHITECTURES = {"bert_tiny": (2, 128), "bert_mini": (4, 256), "bert_base": (12, 768)}


def read_records(shards: Path) -> Batch:
    words = programs.command("shard-tool", "inspect", *sorted(shards.glob("*.tfrecord")), "--json")
    columns: dict[str, list[list[float]]] = {}
    with subprocess.Popen(words, stdout=subprocess.PIPE) as inspect:
        for line in inspect.stdout or []:
            for name, values in json.loads(line).items():
                columns.setdefault(name, []).append(values)
    kinds = {"masked_lm_weights": torch.float32}
    return {
        name: torch.tensor(rows, dtype=kinds.get(name, torch.int64))
        for name, rows in columns.items()
    }


def shuffled_batches(records: Batch, size: int) -> Iterator[Batch]:
    while True:
        for chosen in torch.randperm(len(records["input_ids"])).split(size)[:-1]:
            yield {name: values[chosen] for name, values in records.items()}


def build(arch: str) -> BertForPreTraining:
    layers, hidden = ARCHITECTURES[arch]
    config = BertConfig(
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=hidden // 64,
        intermediate_size=4 * hidden,
        hidden_act="gelu_pytorch_tanh",
        attn_implementation="sdpa",
    )
    return BertForPreTraining(config).train()


def encode(model: BertForPreTraining, batch: Batch) -> tuple[Tensor, Tensor]:
    output = model.bert(
        input_ids=batch["input_ids"],
        attention_mask=batch["input_mask"],
        token_type_ids=batch["segment_ids"],
    )
    return output.last_hidden_state, output.pooler_output


def masked_rows(batch: Batch) -> tuple[Tensor, Tensor]:
    """Where the real predictions lie among the batch's flattened tokens, and their labels."""
    records, length = batch["input_ids"].shape
    rows = batch["masked_lm_positions"] + length * torch.arange(records)[:, None]
    real = batch["masked_lm_weights"] > 0
    return rows[real], batch["masked_lm_ids"][real]


def plain_losses(model: BertForPreTraining, batch: Batch, rows: Tensor, labels: Tensor) -> Losses:
    """As BertForPreTraining computes them: every position is projected onto the vocabulary."""
    logits, pair_logits = model.cls(*encode(model, batch))
    targets = torch.full_like(batch["input_ids"].flatten(), -100).index_put((rows,), labels)
    masked_lm = cross_entropy(logits.flatten(0, 1), targets)
    return masked_lm, cross_entropy(pair_logits, batch["next_sentence_labels"][:, 0])


def masked_losses(model: BertForPreTraining, batch: Batch, rows: Tensor, labels: Tensor) -> Losses:
    """Only the masked positions are projected."""
    hidden, pooled = encode(model, batch)
    logits, pair_logits = model.cls(hidden.flatten(0, 1)[rows], pooled)
    masked_lm = cross_entropy(logits, labels)
    return masked_lm, cross_entropy(pair_logits, batch["next_sentence_labels"][:, 0])


def google_rate(rate: float, completed: int, warmup: int, steps: int) -> float:
    return rate * (completed / warmup if completed < warmup else 1 - completed / steps)


def google_adam(model: BertForPreTraining) -> Callable[[float], None]:
    """Google's update: no bias correction, and no decay of biases or LayerNorm."""
    moments = {
        name: (torch.zeros_like(weight), torch.zeros_like(weight))
        for name, weight in model.named_parameters()
    }

    def update(rate: float) -> None:
        for name, weight in model.named_parameters():
            first, second = moments[name]
            first.lerp_(weight.grad, 0.1)
            second.mul_(0.999).addcmul_(weight.grad, weight.grad, value=0.001)
            decay = 0.0 if "LayerNorm" in name or "bias" in name else 0.01
            weight.data.mul_(1 - rate * decay).addcdiv_(
                first, second.sqrt().add_(1e-6), value=-rate
            )

    return update


def fused_adamw(model: BertForPreTraining) -> Callable[[float], None]:
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-6, fused=True)

    def update(rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()

    return update


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input_file", type=Path, required=True)
    parser.add_argument("--arch", choices=ARCHITECTURES, required=True)
    parser.add_argument("--setup", choices=["plain", "masked", "compiled"], default="masked")
    parser.add_argument("--optimizer", choices=["fused", "google"], default="fused")
    parser.add_argument("--precision", choices=["f32", "bf16"], default="f32")
    parser.add_argument("--paced", action="store_true", help="read a line before each step")
    parser.add_argument("--learning_rate", type=float, required=True)
    for name in ["train_batch_size", "num_train_steps", "num_warmup_steps", "threads"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    flags = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(flags.threads)
    model = build(flags.arch)
    update = google_adam(model) if flags.optimizer == "google" else fused_adamw(model)
    losses: Callable[..., Losses] = plain_losses if flags.setup == "plain" else masked_losses
    if flags.setup == "compiled":
        losses = torch.compile(losses)
    batches = shuffled_batches(read_records(flags.input_file), flags.train_batch_size)
    for completed, batch in zip(range(flags.num_train_steps), batches, strict=False):
        if flags.paced and not sys.stdin.readline():
            return
        started = time.time()
        rows, labels = masked_rows(batch)
        # The count of predictions alone varies, so one compilation serves every step.
        for varying in (rows, labels):
            torch._dynamo.maybe_mark_dynamic(varying, 0)
        with torch.autocast("cpu", torch.bfloat16, enabled=flags.precision == "bf16"):
            masked_lm, next_sentence = losses(model, batch, rows, labels)
        torch.autograd.backward(masked_lm + next_sentence)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        schedule = (completed, flags.num_warmup_steps, flags.num_train_steps)
        update(google_rate(flags.learning_rate, *schedule))
        model.zero_grad()
        times = {"time": time.time(), "seconds": time.time() - started}
        print(json.dumps({"masked_lm_loss": masked_lm.item(), **times}), flush=True)


if __name__ == "__main__":
    main()
