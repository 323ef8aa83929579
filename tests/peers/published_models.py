"""What the comparisons with transformers' models share."""

import functools
import itertools
import json
import os
import struct
from pathlib import Path

import programs
import pytest
import pytorch_bert
import torch
import transformers
import xxhash
from huggingface_hub import snapshot_download
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

CORPUS = Path(os.environ.get("COORD_CORPUS_DIR", programs.ROOT.parent / "shared/corpus"))
SAMPLE = programs.ROOT / "samples/sample.txt"
IGNORED = -100


@pytest.fixture(autouse=True)
def own_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def run(program, *args, **flags):
    return programs.run(programs.command(program, *args, **flags))


@functools.cache
def published(name):
    files = ["config.json", "model.safetensors", "vocab.*", "merges.txt", "tokenizer*.json"]
    return Path(snapshot_download(name, allow_patterns=files))


@functools.cache
def tokenizer_of(name):
    return transformers.AutoTokenizer.from_pretrained(published(name))


def load_whole(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert {"missing_keys", "unexpected_keys"} <= report.keys()
    assert not any(report.values()), report
    return model


def records(shards):
    lines = run("shard-tool", "inspect", *shards, "--json").splitlines()
    return [json.loads(line) for line in lines]


def padded(rows, value):
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def inputs_of(rows, pad):
    mask = padded([[1] * len(row) for row in rows], 0)
    return {"input_ids": padded(rows, pad), "attention_mask": mask}


def masked_batch(rows):
    batch = {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}
    labels = torch.full_like(batch["input_ids"], IGNORED)
    places, ids = pytorch_bert.masked_rows(batch)
    labels.view(-1)[places] = ids
    return {"input_ids": batch["input_ids"], "attention_mask": batch["input_mask"]}, labels


def perturbed(model):
    """Biases and gains start at 0 and 1, where a mistake in using them would not show."""
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.1)
    return model


def evaluate(name, folder, lines=14, **flags):
    """Our results on a passage of the books, in one batch, with its shards and records."""
    job, passage = folder / "job", folder / "passage.txt"
    with (CORPUS / "books.txt").open() as books:
        text = list(itertools.islice(books, 1000, 1000 + lines))
    # Two documents, so that a second sentence can come from another.
    passage.write_text("".join([*text[:7], "\n", *text[7:]]))
    # coord then finds the model in the same cache.
    published(name)
    flags = {"max_seq_length": 48, **flags}
    flags |= {"eval_batch_size": 32, "max_eval_steps": "all", "device": "cpu"}
    run(
        "coord",
        "launch",
        "--do_eval",
        input_file=passage,
        init_checkpoint=name,
        output_dir=job,
        **flags,
    )
    shown = (job / "eval_results.txt").read_text().splitlines()
    results = {key: float(value) for key, value in (line.split(" = ") for line in shown)}
    shards = sorted((job / "shards").glob("*.tfrecord"))
    rows = records(shards)
    assert 6 * 48 // flags["max_seq_length"] <= len(rows) <= 32
    return results, shards, rows


def scores(logits, labels):
    logits, labels = logits[labels != IGNORED], labels[labels != IGNORED]
    return cross_entropy(logits, labels).item(), (
        logits.argmax(-1) == labels
    ).double().mean().item()


def assert_scores(results, heads):
    for head, (loss, accuracy) in heads.items():
        print(head, results[f"{head}_loss"], loss, results[f"{head}_accuracy"], accuracy)
        assert results[f"{head}_loss"] == pytest.approx(loss, rel=1e-4)
        assert results[f"{head}_accuracy"] == pytest.approx(accuracy, rel=1e-3)
    assert results["loss"] == pytest.approx(sum(loss for loss, _ in heads.values()), rel=1e-4)


def assert_fills_alike(name, logits_of, text):
    """`text` has two masks."""
    tokenizer = tokenizer_of(name)
    inputs = tokenizer(text, return_tensors="pt")
    logits = logits_of(inputs)[inputs["input_ids"] == tokenizer.mask_token_id]
    blocks = run("coord", "fill-mask", published(name), text).split("\n\n")
    assert len(blocks) == 2
    for block, probabilities in zip(blocks, logits.softmax(-1), strict=True):
        shares, words = zip(*(line.split("  ") for line in block.splitlines()), strict=True)
        best = probabilities.topk(5)
        assert list(words) == [tokenizer.decode([id]).strip() for id in best.indices]
        assert list(map(float, shares)) == pytest.approx(best.values.tolist(), rel=1e-3, abs=6e-5)


def payloads(shard):
    with shard.open("rb") as file:
        while header := file.read(12):
            yield file.read(struct.unpack("<Q", header[:8])[0])
            file.read(4)


def split_mix(state):
    while True:
        bits = state = (state + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        yield bits ^ bits >> 31


def evaluation_mask(payload, ids, tokenizer, rate=0.15):
    """Repeats coord's draws for one record, and returns what the model reads, and the labels."""
    draws = itertools.islice(split_mix(xxhash.xxh3_64_intdigest(payload)), 1, None)
    specials = set(tokenizer.all_special_ids)
    ordinary = [id for id in range(len(tokenizer)) if id not in specials]
    shown, labels = list(ids), [IGNORED] * len(ids)
    places = [
        place for place, id in enumerate(ids) if id not in specials or id == tokenizer.unk_token_id
    ]
    for _ in range(max(1, round(rate * len(ids)))):
        chosen = next(draws) * len(places) >> 64
        place, places[chosen] = places[chosen], places[-1]
        places.pop()
        labels[place], fraction = ids[place], next(draws) / 2**64
        if fraction >= 0.2:
            shown[place] = tokenizer.mask_token_id
        elif fraction >= 0.1:
            shown[place] = ordinary[next(draws) * len(ordinary) >> 64]
    return shown, labels
