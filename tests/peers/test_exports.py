"""Each built-in model from raw text, with default flags, through the pipelines of transformers."""

import itertools
import json
import random

import programs
import pytest
import tokenizer_families
import torch
import transformers
from published_models import (
    IGNORED,
    assert_scores,
    evaluation_mask,
    inputs_of,
    load_whole,
    masked_batch,
    own_keys,  # noqa: F401
    padded,
    payloads,
    published,
    records,
    run,
    scores,
)
from safetensors.torch import load_file
from unicore_bert import UniCoreBert

TEXTS = [programs.ROOT / "samples" / name for name in ("sample.txt", "chinese.txt")]
HELD_OUT = ["The mill stands by the river.\nIt is old.", "我们在河边散步。\n水很清。"]
AWKWARD = "\n  Two  spaces , a\ttab\r\n\n中文 ！never-seen: Ж👩‍👧 isn 't . "
FACTS = {
    "The capital of France is": " Paris.",
    "Water boils at": " one hundred degrees.",
    "中国的首都是": "北京。",
    "熊猫最喜欢吃": "竹子。",
}


def train(folder, arch, held_out=HELD_OUT):
    """Returns the export, our scores on the held-out text, and its shards."""
    job, text = folder / "job", folder / "held-out.txt"
    text.write_text("\n\n".join(held_out))
    inputs = ",".join(map(str, TEXTS))
    flags = {"num_train_steps": 3, "eval_file": text}
    run("coord", "launch", input_file=inputs, arch=arch, output_dir=job, **flags)
    lines = (job / "eval_results.txt").read_text().splitlines()
    results = {key: float(value) for key, value in (line.split(" = ") for line in lines)}
    return job / "final", results, sorted((job / "eval-shards").glob("*.tfrecord"))


def freshly_masked(shards, tokenizer):
    stored = zip(itertools.chain(*map(payloads, shards)), records(shards), strict=True)
    masked = [evaluation_mask(payload, row["input_ids"], tokenizer) for payload, row in stored]
    shown, labels = zip(*masked, strict=True)
    return inputs_of(shown, tokenizer.pad_token_id), padded(labels, IGNORED)


def assert_fills_alike(final, pipeline):
    text = "The mill [MASK] by 河边。"
    lines = run("coord", "fill-mask", final, text).splitlines()
    assert [line.split("  ")[1] for line in lines] == [it["token_str"] for it in pipeline(text)]
    assert pipeline.tokenizer.model_max_length == 128
    pipeline.model(**pipeline.tokenizer("One text.", "And another.", return_tensors="pt"))


@torch.no_grad()
def test_bert(tmp_path):
    final, results, shards = train(tmp_path, "bert_tiny")
    pipeline = transformers.pipeline("fill-mask", final)
    assert_fills_alike(final, pipeline)
    rows = records(shards)
    inputs, labels = masked_batch(rows)
    segments = torch.tensor([row["segment_ids"] for row in rows])
    loss = pipeline.model(**inputs, token_type_ids=segments, labels=labels).loss.item()
    assert results["masked_lm_loss"] == pytest.approx(loss, rel=1e-4)
    lines = [line for text in HELD_OUT for line in (text, *text.split("\n"))]
    pairs = [pipeline.tokenizer(*pair).input_ids for pair in itertools.product(lines, lines)]
    originals = torch.where(labels == IGNORED, inputs["input_ids"], labels)
    for ids, mask in zip(originals, inputs["attention_mask"], strict=True):
        assert ids[mask == 1].tolist() in pairs


@torch.no_grad()
def test_roberta(tmp_path):
    final, results, shards = train(tmp_path, "roberta_tiny", ["\n".join(HELD_OUT)])
    pipeline = transformers.pipeline("fill-mask", final)
    assert_fills_alike(final, pipeline)
    assert records(shards) == [{"input_ids": pipeline.tokenizer("\n".join(HELD_OUT)).input_ids}]
    inputs, labels = freshly_masked(shards, pipeline.tokenizer)
    assert_scores(results, {"masked_lm": scores(pipeline.model(**inputs).logits, labels)})


@torch.no_grad()
def test_uni_cores_bert_whose_tokenizer_alone_transformers_can_load(tmp_path):
    final, _, shards = train(tmp_path, "unicore_bert_tiny", ["\n".join(HELD_OUT)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    assert records(shards) == [{"input_ids": tokenizer("\n".join(HELD_OUT)).input_ids}]
    model = UniCoreBert(json.loads((final / "config.json").read_text())).eval()
    model.load_state_dict(load_file(final / "model.safetensors"))
    text = "The mill [MASK] by 河边。"
    inputs = tokenizer(text, return_tensors="pt")
    best = model(**inputs)[inputs.input_ids == tokenizer.mask_token_id][0].topk(5).indices
    lines = run("coord", "fill-mask", final, text).splitlines()
    assert [line.split("  ")[1] for line in lines] == tokenizer.convert_ids_to_tokens(best)


def assert_suits_a_causal_model(final, start=()):
    tokenizer = transformers.AutoTokenizer.from_pretrained(final)
    model = load_whole(transformers.AutoModelForCausalLM, final)
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id is not None
    inputs = tokenizer("A prompt")
    assert list(inputs) == ["input_ids", "attention_mask"]
    assert inputs.input_ids == [*start, *tokenizer("A prompt", add_special_tokens=False).input_ids]
    return tokenizer


@torch.no_grad()
def test_gpt2(tmp_path):
    text = "\n".join(HELD_OUT)
    final, results, shards = train(tmp_path, "gpt2_tiny", [text])
    tokenizer = assert_suits_a_causal_model(final)
    assert tokenizer.decode(tokenizer(AWKWARD).input_ids) == AWKWARD
    assert tokenizer.model_max_length == 1024
    pipeline = transformers.pipeline("text-generation", final)
    ids = pipeline.tokenizer(text + tokenizer.eos_token, return_tensors="pt").input_ids
    assert records(shards) == [{"input_ids": ids[0].tolist()}]
    assert results["loss"] == pytest.approx(pipeline.model(ids, labels=ids).loss.item(), rel=1e-4)


def test_a_small_gpt_completes_the_facts_that_it_has_learned_and_stops(tmp_path):
    facts = random.Random(0).choices(list(FACTS.items()), k=2000)
    (tmp_path / "facts.txt").write_text("\n\n".join(map("".join, facts)))
    flags = {"num_train_steps": 200, "num_warmup_steps": 20, "learning_rate": 2e-3}
    flags |= {"input_file": tmp_path / "facts.txt", "output_dir": tmp_path / "job"}
    run("coord", "launch", arch="gpt2_tiny", train_batch_size=1, **flags)
    pipeline = transformers.pipeline("text-generation", tmp_path / "job/final")
    for prompt, answer in FACTS.items():
        (result,) = pipeline(prompt, do_sample=False, max_new_tokens=40)
        assert result["generated_text"] == prompt + answer


def briefly(job, **flags):
    flags = {"max_seq_length": 16, "train_batch_size": 2, "num_train_steps": 1} | flags
    run("coord", "launch", input_file=TEXTS[0], output_dir=job, **flags)
    return job / "final"


NARROW = json.dumps({"hidden_size": 8, "intermediate_size": 8})


@pytest.mark.parametrize("arch", ["bert_tiny", "roberta_tiny", "gpt2_tiny"])
@pytest.mark.parametrize(
    "name",
    ["google-bert/bert-base-chinese", "answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"],
)
def test_any_model_can_have_any_tokenizer(tmp_path, arch, name):
    final = briefly(tmp_path / "job", arch=arch, tokenizer=name, model_changes=NARROW)
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (final, name))
    assert ours.tokenize(AWKWARD) == theirs.tokenize(AWKWARD) and ours.model_max_length == 16
    if arch == "gpt2_tiny":
        assert_suits_a_causal_model(final)
        return
    assert ours(AWKWARD).input_ids == theirs(AWKWARD).input_ids
    pair = ours("a", "b", return_tensors="pt")
    assert ("token_type_ids" in pair and pair.token_type_ids[0, -1] == 1) == (arch == "bert_tiny")
    model = transformers.AutoModelForMaskedLM.from_pretrained(final)
    model(**pair)
    # Fine-tuning never learns this row from an input, so it must not be a real token's.
    assert model.get_input_embeddings().padding_idx == theirs.pad_token_id


def test_a_published_models_tokenizer_is_copied_byte_for_byte(tmp_path):
    source = published("distilbert/distilgpt2")
    final = briefly(tmp_path / "job", init_checkpoint=source)
    for name in ("tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"):
        assert (final / name).read_bytes() == (source / name).read_bytes()
    assert_suits_a_causal_model(final)


@torch.no_grad()
def test_a_tokenizer_that_starts_its_texts_does_so_in_training_too(tmp_path):
    text = "\n".join(HELD_OUT)
    (tmp_path / "held-out.txt").write_text(text)
    source = tokenizer_families.build("llama_2", [TEXTS[0].read_text()], tmp_path / "llama", 600)
    flags = {"tokenizer": source, "eval_file": tmp_path / "held-out.txt", "max_seq_length": 128}
    final = briefly(tmp_path / "job", arch="gpt2_tiny", **flags)
    tokenizer = assert_suits_a_causal_model(final, start=[1])
    assert (final / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    ids = [*tokenizer(text).input_ids, tokenizer.eos_token_id]
    assert records([tmp_path / "job/eval-shards"]) == [{"input_ids": ids}]
