"""Saves a model for coord to start from, and trains it in f32 on one batch of all the records."""

import argparse
import sys
from itertools import pairwise

import pytorch_bert
import torch
from torch.nn.functional import cross_entropy
from transformers import PreTrainedModel

from .batches import on_device, token_records
from .hugging_face import IGNORED, build
from .timing import report


def saved_model(flags: argparse.Namespace, **changes: object) -> PreTrainedModel:
    model = build(flags.config, flags.device, **changes)
    # Biases and gains start at 0 and 1, where a mistake in using them would not show.
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.05)
    model.save_pretrained(flags.save_to)
    return model


def bert(flags: argparse.Namespace) -> None:
    """With Google's optimizer."""
    # Hugging Face gives the padding token's embedding no gradient; Google's BERT and ours do.
    model = saved_model(
        flags, hidden_dropout_prob=0, attention_probs_dropout_prob=0, pad_token_id=None
    )
    records = pytorch_bert.read_records(flags.shards)
    rows, labels = (values.to(flags.device) for values in pytorch_bert.masked_rows(records))
    batch = on_device(records, flags.device)
    update = pytorch_bert.google_adam(model)
    for completed in range(flags.num_train_steps):
        loss = torch.add(*pytorch_bert.plain_losses(model, batch, rows, labels))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        report(loss=loss.item(), grad_norm=norm.item())
        schedule = (completed, flags.num_warmup_steps, flags.num_train_steps)
        update(pytorch_bert.google_rate(flags.learning_rate, *schedule))
        model.zero_grad()


def documents(ids: list[int], end: int) -> list[list[int]]:
    bounds = [0, *(at + 1 for at, token in enumerate(ids[:-1]) if token == end), len(ids)]
    return [ids[first:last] for first, last in pairwise(bounds)]


def decoder(flags: argparse.Namespace) -> None:
    """With AdamW, and each document on its own."""
    model, records = saved_model(flags), token_records(flags.shards)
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
