"""PyTorch's side of the check, for Llama and its relatives."""

import argparse
import json
import sys
from collections.abc import Callable
from itertools import pairwise

import programs
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from .peer_timing import matmul_rate, report, report_rates, training_seconds
from .session import json_lines

IGNORED = -100


def build(flags: argparse.Namespace) -> PreTrainedModel:
    config = AutoConfig.for_model(**json.loads(flags.config.read_text()), use_cache=False)
    with torch.device(flags.device):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(
            config, attn_implementation="sdpa"
        )
    return model.train()


def read_records(flags: argparse.Namespace) -> list[list[int]]:
    files = sorted(flags.shards.glob("*.tfrecord"))
    lines = programs.run(programs.command("shard-tool", "inspect", *files, "--json"))
    return [record["input_ids"] for record in json_lines(lines)]


def documents(ids: list[int], end: int) -> list[list[int]]:
    bounds = [0, *(at + 1 for at, token in enumerate(ids[:-1]) if token == end), len(ids)]
    return [ids[first:last] for first, last in pairwise(bounds)]


def parity(flags: argparse.Namespace) -> None:
    """Saves a model for coord to start from, and trains it in f32, each document on its own."""
    model, records = build(flags), read_records(flags)
    # Gains start at 1, where a mistake in using them would not show.
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.05)
    model.save_pretrained(flags.save_to)
    texts = [text for ids in records for text in documents(ids, flags.end_token)]
    if len(texts) == len(records):
        sys.exit("no record holds two documents: give a --corpus with shorter ones")
    inputs = [torch.tensor([text], device=flags.device) for text in texts]
    following = [token for ids in records for token in [*ids[1:], IGNORED]]
    labels = torch.tensor(following, device=flags.device)
    optimizer = torch.optim.AdamW(
        model.parameters(), flags.learning_rate, betas=(0.9, 0.95), eps=1e-6, weight_decay=0
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, flags.num_train_steps)
    for _ in range(flags.num_train_steps):
        loss = cross_entropy(torch.cat([model(input_ids=ids).logits[0] for ids in inputs]), labels)
        torch.autograd.backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        report(loss=loss.item(), grad_norm=norm.item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def lean_loss(model: PreTrainedModel, how: str | None) -> Callable[[Tensor], Tensor]:
    """Hugging Face's loss without its search for packed documents, which waits for the device.

    With no mask, attention takes SDPA's causal kernels. `how` it is compiled is "layers", "whole"
    or not at all.
    """
    body = model.model

    def head(hidden: Tensor, ids: Tensor) -> Tensor:
        labels = pad(ids[:, 1:], (0, 1), value=IGNORED)
        return cross_entropy(model.lm_head(body.norm(hidden)).flatten(0, 1), labels.flatten())

    finish = torch.compile(head) if how == "layers" else head
    # The layers share one compilation, which takes a fraction of the time.
    for layer in body.layers if how == "layers" else []:
        layer.compile()

    def loss(ids: Tensor) -> Tensor:
        hidden = body.embed_tokens(ids)
        angles = body.rotary_emb(hidden, torch.arange(ids.shape[1], device=ids.device)[None])
        for layer in body.layers:
            hidden = layer(hidden, attention_mask=None, position_embeddings=angles)
        return finish(hidden, ids)

    return torch.compile(loss) if how == "whole" else loss


def token_rate(flags: argparse.Namespace, setup: str, batches: Tensor) -> float:
    model = build(flags)
    lean = lean_loss(model, flags.compile if setup == "compiled" else None)

    def loss_of(index: int) -> Tensor:
        ids = batches[index]
        return model(input_ids=ids, labels=ids).loss if setup == "plain" else lean(ids)

    tokens: int = batches[flags.warm :].numel()
    return tokens / training_seconds(flags, model, loss_of)


def speed(flags: argparse.Namespace) -> None:
    """Each record is one text, for both sides. The batches are on the device beforehand."""
    report(matmul=matmul_rate(flags.matmul_size, flags.device))
    records = read_records(flags)
    length = max(map(len, records))
    whole = torch.tensor([ids for ids in records if len(ids) == length])
    batches = whole[torch.randint(len(whole), (flags.warm + flags.timed, flags.batch))]
    batches = batches.to(flags.device)
    report_rates(["plain", "eager", "compiled"], lambda setup: token_rate(flags, setup, batches))
