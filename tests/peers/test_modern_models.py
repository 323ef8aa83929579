"""Llama, Mistral, Qwen, ModernBERT and XLM-RoBERTa, small and published, against transformers."""

import itertools
import json
import subprocess

import programs
import pytest
import torch
import transformers
from published_models import (
    IGNORED,
    SAMPLE,
    assert_fills_alike,
    assert_scores,
    evaluate,
    evaluation_mask,
    load_whole,
    masked_batch,
    own_keys,  # noqa: F401
    payloads,
    perturbed,
    published,
    records,
    run,
    scores,
    tokenizer_of,
)
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

STEPS, RATE, DECAY, BETAS, EPSILON = 10, 1e-3, 0.1, (0.9, 0.95), 1e-6
SIZES = {"vocab_size": 307, "hidden_size": 42, "intermediate_size": 53, "num_hidden_layers": 3}
DECODER = SIZES | {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 10}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
DECODERS = {
    "llama": DECODER
    | {
        "attention_bias": True,
        "mlp_bias": True,
        "pad_token_id": 0,
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64, "rope_theta": 500.0},
    },
    "mistral": DECODER
    | {"sliding_window": 17, "rope_parameters": {"rope_type": "linear", "factor": 3.0}},
    "qwen2": DECODER
    | {
        "tie_word_embeddings": True,
        "use_sliding_window": True,
        "sliding_window": 9,
        "max_window_layers": 2,
    },
    "qwen3": DECODER
    | {
        "max_position_embeddings": 2048,
        "rope_parameters": YARN,
        "num_key_value_heads": 1,
        "use_sliding_window": True,
        "sliding_window": 30,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    },
}
ENCODER = SIZES | {"num_attention_heads": 3, "pad_token_id": 0}
MODERNBERT = (
    ENCODER
    | dict.fromkeys(["bos_token_id", "cls_token_id"], 2)
    | dict.fromkeys(["eos_token_id", "sep_token_id"], 3)
)
BIASES = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias", "classifier_bias"], True)
ENCODERS = {
    "modernbert": ("modernbert", MODERNBERT | {"local_attention": 21, "num_hidden_layers": 4}),
    "modernbert with biases": (
        "modernbert",
        MODERNBERT
        | BIASES
        | {
            "tie_word_embeddings": False,
            "decoder_bias": False,
            "local_attention": 8,
            "global_attn_every_n_layers": 2,
        },
    ),
    "xlm-roberta": (
        "xlm-roberta",
        ENCODER | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    ),
}


def make_shards(folder, kind, **flags):
    """Of short documents, so that most records hold several."""
    lines = [line for line in SAMPLE.read_text().splitlines() if line][:18]
    text = folder / "text.txt"
    text.write_text("".join(line + "\n" * (1 + at % 2) for at, line in enumerate(lines)))
    tokenizer = folder / ("tokenizer.json" if kind == "bpe" else "vocab.txt")
    run("shard-tool", "vocab", SAMPLE, kind=kind, size=300, output_file=tokenizer)
    flags |= {"tokenizer": tokenizer, "output_dir": folder / "shards", "max_seq_length": 141}
    run("shard-tool", "create", input_file=text, shards=3, **flags)
    return records(sorted((folder / "shards").glob("*.tfrecord")))


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    rows = [row["input_ids"] for row in make_shards(folder, "bpe", layout="packed")]
    end = transformers.PreTrainedTokenizerFast(
        tokenizer_file=str(folder / "tokenizer.json")
    ).convert_tokens_to_ids("<|endoftext|>")
    assert sum(end in row[:-1] for row in rows) >= 3
    return folder / "shards", rows, end


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("masked")
    return folder / "shards", make_shards(folder, "wordpiece", dupe_factor=1)


def documents(ids, end):
    """The slices of a record that each run to an end token."""
    bounds = [0, *(at + 1 for at, id in enumerate(ids[:-1]) if id == end), len(ids)]
    return [slice(*pair) for pair in itertools.pairwise(bounds)]


def logits_of(model, rows, end):
    """Each document goes through the model alone."""
    texts = [row[document] for row in rows for document in documents(row, end)]
    return torch.cat([model(input_ids=torch.tensor([text])).logits[0] for text in texts])


def next_tokens(rows):
    return torch.tensor([label for row in rows for label in [*row[1:], IGNORED]])


def random_model(kind, model_type, keys, folder):
    torch.manual_seed(1)
    model = perturbed(
        kind.from_config(
            transformers.AutoConfig.for_model(model_type, **json.loads(json.dumps(keys)))
        )
    )
    model.save_pretrained(folder)
    return model


def train_in_pytorch(model, loss_of):
    """Returns the losses, and the clipped gradients of step 1."""
    groups = [
        {"params": [it for it in model.parameters() if it.dim() > 1], "weight_decay": DECAY},
        {"params": [it for it in model.parameters() if it.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=RATE, betas=BETAS, eps=EPSILON)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 0, STEPS)
    losses, first = [], None
    for _ in range(STEPS):
        loss = loss_of(model)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        named = model.named_parameters(remove_duplicate=False)
        first = first or {name: it.grad.clone() for name, it in named}
        losses.append(loss.item())
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return losses, first


def assert_trains_alike(folder, shards, batch, kind, model, loss_of, ways, **flags):
    """From folder/start, on one batch that holds every record, with each (ranks, recomputation)."""
    losses, gradients = train_in_pytorch(model, loss_of)
    names = load_file(folder / "start/model.safetensors").keys()
    flags |= {
        "input_file": shards,
        "init_checkpoint": folder / "start",
        "device": "cpu",
        "threads": 1,
    }
    flags |= {"train_batch_size": batch, "num_train_steps": STEPS, "num_warmup_steps": 0}
    flags |= {"optimizer": "adamw", "lr_scheduler": "cosine", "learning_rate": RATE}
    flags |= {"weight_decay": DECAY, "adam_betas": str(BETAS), "adam_eps": EPSILON}
    flags |= {"save_checkpoints_steps": 1, "keep_checkpoint_max": 0}
    for ranks, recomputes in ways:
        job = folder / f"job-{ranks}-{recomputes}"
        run(
            "coord",
            "launch",
            f"--recompute_activations={recomputes}",
            output_dir=job,
            ranks=ranks,
            **flags,
        )
        assert [step["loss"] for step in programs.read_metrics(job)] == pytest.approx(
            losses, rel=1e-4
        )
        moments = load_file(job / "checkpoint-1/optimizer.safetensors")
        assert {name[2:] for name in moments if name.startswith("m.")} == names
        for name in names:
            gradient = gradients[name]
            # After one step, the first moment is a tenth of the gradient. Softmax cancels that of a
            # bias of keys that are not rotated, and leaves only rounding.
            error = (10 * moments[f"m.{name}"] - gradient).norm()
            assert error <= (1e-7 if name.endswith("key.bias") else 1e-4 * gradient.norm()), name
    exported = load_whole(kind, job / "final")
    assert loss_of(exported).item() == pytest.approx(loss_of(model).item(), rel=1e-4)


EVERY_WAY = list(itertools.product([1, 3], [False, True]))


@pytest.mark.parametrize("model_type", DECODERS)
def test_a_decoder_trains_as_in_transformers(tmp_path, packed, model_type):
    shards, rows, end = packed
    kind = transformers.AutoModelForCausalLM
    model = random_model(kind, model_type, DECODERS[model_type], tmp_path / "start")

    def loss_of(model):
        return cross_entropy(logits_of(model, rows, end), next_tokens(rows))

    assert_trains_alike(tmp_path, shards, len(rows), kind, model, loss_of, EVERY_WAY)


def test_a_flag_lets_documents_attend_to_one_another(tmp_path, packed):
    shards, rows, _ = packed
    kind = transformers.AutoModelForCausalLM
    model = random_model(kind, "llama", DECODER, tmp_path / "start")

    def loss_of(model):
        return cross_entropy(logits_of(model, rows, None), next_tokens(rows))

    flags = {"attend_across_documents": "true"}
    assert_trains_alike(tmp_path, shards, len(rows), kind, model, loss_of, [(1, False)], **flags)


@pytest.mark.parametrize("name", ENCODERS)
def test_an_encoder_trains_as_in_transformers(tmp_path, masked, name):
    shards, rows = masked
    kind = transformers.AutoModelForMaskedLM
    model = random_model(kind, *ENCODERS[name], tmp_path / "start")
    inputs, labels = masked_batch(rows)
    if name == "xlm-roberta":
        # A stored mask may draw [PAD] as its random token, which RoBERTa's own masking never does.
        inputs["position_ids"] = torch.arange(1, labels.shape[1] + 1)[None]

    def loss_of(model):
        return cross_entropy(model(**inputs).logits.flatten(0, 1), labels.flatten())

    assert_trains_alike(tmp_path, shards, len(rows), kind, model, loss_of, EVERY_WAY)


@pytest.mark.parametrize("model_type", ["qwen3", "modernbert"])
def test_weights_start_as_transformers_starts_them(tmp_path, packed, masked, model_type):
    is_causal = model_type == "qwen3"
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForMaskedLM
    keys = (DECODER if is_causal else MODERNBERT) | {"hidden_size": 96, "initializer_range": 0.1}
    torch.manual_seed(1)
    model = kind.from_config(
        transformers.AutoConfig.for_model(model_type, tie_word_embeddings=False, **keys)
    )
    model.config.save_pretrained(tmp_path)
    flags = {
        "input_file": (packed if is_causal else masked)[0],
        "model_config": tmp_path / "config.json",
    }
    flags |= {"train_batch_size": 1, "num_train_steps": 1, "learning_rate": 1e-30, "device": "cpu"}
    run("coord", "launch", output_dir=tmp_path / "job", ranks=1, **flags)
    ours = load_whole(kind, tmp_path / "job/final").state_dict()
    for name, theirs in model.state_dict().items():
        # The mean of the fourth powers tells a truncated distribution from a whole one.
        for power, tolerance in [(2, 0.05), (4, 0.08)]:
            found, expected = (
                it.pow(power).mean().item() ** (1 / power) for it in (ours[name], theirs)
            )
            assert found == pytest.approx(expected, rel=tolerance, abs=1e-20), name


def greedy(model, tokenizer, prompt, count):
    ids = tokenizer(prompt, return_tensors="pt")["input_ids"]
    made = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False
    )
    return tokenizer.decode(made[0, ids.shape[1] :]).removesuffix(tokenizer.eos_token) + "\n"


def generate(model, prompt, count):
    """As bytes, since reading text would turn a carriage return into a line feed."""
    words = programs.command(
        "coord", "generate", model, prompt, max_new_tokens=count, temperature=0
    )
    return subprocess.run(words, check=True, stdout=subprocess.PIPE).stdout.decode()


@pytest.mark.parametrize("model_type", ["qwen3", "gpt2"])
def test_the_cache_gives_transformers_text_after_a_prompt_of_several_chunks(
    tmp_path, packed, model_type
):
    shards, _, end = packed
    keys = DECODERS.get(model_type, {"n_embd": 42, "n_head": 3, "n_layer": 2})
    keys = keys | {
        "vocab_size": 300,
        "bos_token_id": end,
        "eos_token_id": end,
        "initializer_range": 0.3,
    }
    model = random_model(transformers.AutoModelForCausalLM, model_type, keys, tmp_path).eval()
    file = str(shards.parent / "tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file, eos_token="<|endoftext|>")
    tokenizer.save_pretrained(tmp_path)
    prompt = SAMPLE.read_text()[:700]
    assert len(tokenizer(prompt)["input_ids"]) > 256
    expected = greedy(model, tokenizer, prompt, 40)
    assert len(set(expected)) > 8
    assert generate(tmp_path, prompt, 40) == expected


@torch.no_grad()
def test_the_published_smollm2_scores_and_generates_as_in_transformers(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M"
    results, _, rows = evaluate(name, tmp_path, max_seq_length=96)
    rows = [row["input_ids"] for row in rows]
    model = transformers.AutoModelForCausalLM.from_pretrained(published(name), dtype=torch.float32)
    tokenizer = tokenizer_of(name)
    logits = logits_of(model, rows, tokenizer.eos_token_id)
    assert_scores(results, {"causal_lm": scores(logits, next_tokens(rows))})
    for prompt in ["The capital of France is", "中国的首都是"]:
        assert generate(published(name), prompt, 16) == greedy(model, tokenizer, prompt, 16)


@pytest.mark.parametrize(
    ("name", "length", "separates_documents"),
    [("answerdotai/ModernBERT-base", 300, True), ("FacebookAI/xlm-roberta-base", 96, False)],
)
@torch.no_grad()
def test_a_published_encoder_scores_and_fills_as_in_transformers(
    tmp_path, name, length, separates_documents
):
    results, shards, rows = evaluate(
        name, tmp_path, lines=24 if length > 128 else 10, max_seq_length=length
    )
    model = transformers.AutoModelForMaskedLM.from_pretrained(published(name))
    tokenizer = tokenizer_of(name)
    end = tokenizer.sep_token_id
    rows = [row["input_ids"] for row in rows]
    assert any(end in row[:-1] for row in rows) or not separates_documents
    # Longer than ModernBERT's window.
    assert max(it.stop - it.start for row in rows for it in documents(row, end)) > length / 2
    rate = json.loads((shards[0].parent / "manifest.json").read_text())["tokens"]["masking"][
        "probability"
    ]
    stored = zip(itertools.chain(*map(payloads, shards)), rows, strict=True)
    shown, labels = zip(*(evaluation_mask(*pair, tokenizer, rate) for pair in stored), strict=True)
    texts = []
    for ids, targets in zip(shown, labels, strict=True):
        for part in documents(ids, end if separates_documents else None):
            start = [tokenizer.cls_token_id] * (part.start > 0)
            texts.append((start + ids[part], [IGNORED] * len(start) + targets[part]))
    logits = logits_of(model, [ids for ids, _ in texts], None)
    labels = torch.tensor([label for _, targets in texts for label in targets])
    assert_scores(results, {"masked_lm": scores(logits, labels)})
    text = f"The {tokenizer.mask_token} of France is {tokenizer.mask_token}."
    assert_fills_alike(name, lambda it: model(**it).logits, text)
