"""The peer for Llama and ModernBERT: trains Hugging Face's model on coord's packed shards.

It prints one JSON line of metrics for each step.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

import programs
import torch
from pytorch_bert import google_rate, shuffled_batches
from rotary_models import HEAD_SIZE, SHAPES, Shape
from torch import Tensor
from torch.nn.functional import cross_entropy
from transformers import (
    LlamaConfig,
    LlamaForCausalLM,
    ModernBertConfig,
    ModernBertForMaskedLM,
    PreTrainedModel,
)

# ModernBERT's.
MASK_ID = 50_284


def read_full_records(shards: Path) -> Tensor:
    words = programs.command("shard-tool", "inspect", *sorted(shards.glob("*.tfrecord")), "--json")
    records = [json.loads(line)["input_ids"] for line in programs.run(words).splitlines()]
    length = max(map(len, records))
    return torch.tensor([ids for ids in records if len(ids) == length])


def build(shape: Shape) -> PreTrainedModel:
    sizes = {
        "vocab_size": shape.vocabulary,
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.hidden,
        "intermediate_size": shape.intermediate,
        "num_attention_heads": shape.hidden // HEAD_SIZE,
        "tie_word_embeddings": True,
        "attn_implementation": "sdpa",
    }
    if not shape.is_causal:
        return ModernBertForMaskedLM(ModernBertConfig(**sizes)).train()
    config = LlamaConfig(num_key_value_heads=shape.key_value_heads, use_cache=False, **sizes)
    return LlamaForCausalLM(config).train()


def example(shape: Shape, ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What the model reads, the places among its flattened tokens that have labels, and those."""
    records, length = ids.shape
    starts = length * torch.arange(records)[:, None]
    if shape.is_causal:
        return ids, (starts + torch.arange(length - 1)).flatten(), ids[:, 1:].flatten()
    places = torch.rand(records, length).topk(shape.predictions(length)).indices
    return (
        ids.scatter(1, places, MASK_ID),
        (starts + places).flatten(),
        ids.gather(1, places).flatten(),
    )


def head_loss(model: PreTrainedModel, hidden: Tensor, rows: Tensor, labels: Tensor) -> Tensor:
    """Only the places that have labels are projected."""
    hidden = hidden.flatten(0, 1)[rows]
    if isinstance(model, ModernBertForMaskedLM):
        hidden = model.head(hidden)
    return cross_entropy(model.get_output_embeddings()(hidden), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input_file", type=Path, required=True)
    parser.add_argument("--arch", choices=SHAPES, required=True)
    parser.add_argument("--setup", choices=["masked", "compiled"], required=True)
    parser.add_argument("--paced", action="store_true", help="read a line before each step")
    parser.add_argument("--learning_rate", type=float, required=True)
    for name in ["train_batch_size", "num_train_steps", "num_warmup_steps", "threads"]:
        parser.add_argument(f"--{name}", type=int, required=True)
    flags = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(flags.threads)
    shape = SHAPES[flags.arch]
    model = build(shape)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    loss_of: Callable[..., Tensor] = head_loss
    if flags.setup == "compiled":
        # Layer by layer, the masks are made outside the graphs, so those that hide nothing are left out.
        for layer in model.model.layers:
            layer.compile(dynamic=False)
        loss_of = torch.compile(head_loss, dynamic=False)
    records = {"input_ids": read_full_records(flags.input_file)}
    batches = shuffled_batches(records, flags.train_batch_size)
    for completed, batch in zip(range(flags.num_train_steps), batches, strict=False):
        if flags.paced and not sys.stdin.readline():
            return
        started = time.time()
        ids, rows, labels = example(shape, batch["input_ids"])
        loss = loss_of(model, model.model(input_ids=ids).last_hidden_state, rows, labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        schedule = (completed, flags.num_warmup_steps, flags.num_train_steps)
        optimizer.param_groups[0]["lr"] = google_rate(flags.learning_rate, *schedule)
        optimizer.step()
        model.zero_grad()
        print(json.dumps({"loss": loss.item(), "seconds": time.time() - started}), flush=True)


if __name__ == "__main__":
    main()
