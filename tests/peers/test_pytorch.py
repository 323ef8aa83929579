"""coord launch against Hugging Face's BERT in PyTorch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import programs
import pytest
import pytorch_bert
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, BertConfig, BertForPreTraining

CORPUS = Path(os.environ.get("COORD_CORPUS_DIR", programs.ROOT.parent / "shared/corpus"))


@pytest.fixture(autouse=True)
def own_keys(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))


def launch(**flags):
    programs.run(programs.command("coord", "launch", **flags))
    return programs.read_metrics(flags["output_dir"])


def load_whole(folder):
    model, report = BertForPreTraining.from_pretrained(folder, output_loading_info=True)
    assert {"missing_keys", "unexpected_keys"} <= report.keys()
    assert not any(report.values()), report
    return model


def first_lines(count, path):
    path.write_text("".join((CORPUS / "books.txt").read_text().splitlines(keepends=True)[:count]))
    return path


def perturbed_model(activation):
    """Biases and gains start at 0 and 1, where a mistake in using them would not show."""
    torch.manual_seed(1)
    config = BertConfig(
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=512,
        hidden_act=activation,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
        # Hugging Face gives this token's embedding no gradient; Google's BERT and ours do.
        pad_token_id=None,
    )
    model = BertForPreTraining(config)
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.05)
    return model


def hugging_face_loss(model, batch):
    labels = torch.full_like(batch["input_ids"], -100)
    rows, ids = pytorch_bert.masked_rows(batch)
    labels.view(-1)[rows] = ids
    return model(
        input_ids=batch["input_ids"],
        attention_mask=batch["input_mask"],
        token_type_ids=batch["segment_ids"],
        labels=labels,
        next_sentence_label=batch["next_sentence_labels"][:, 0],
    ).loss


@pytest.mark.parametrize(
    ("activation", "spread"),
    [("gelu", {"ranks": 1}), ("gelu_new", {"ranks": 2, "micro_batch_size": 3})],
)
def test_ten_steps_and_every_gradient_agree(tmp_path, activation, spread):
    steps, warmup, rate = 10, 2, 1e-3
    shards = programs.make_shards(first_lines(82, tmp_path / "text"), tmp_path / "shards", 96, 1)
    # One batch holds every record, so the order in which they are read cannot matter.
    batch = pytorch_bert.read_records(shards)
    assert not batch["input_mask"].all()
    model, job = perturbed_model(activation), tmp_path / "job"
    model.save_pretrained(tmp_path / "start")
    ours = launch(
        input_file=shards,
        init_checkpoint=tmp_path / "start",
        output_dir=job,
        device="cpu",
        train_batch_size=len(batch["input_ids"]),
        num_train_steps=steps,
        num_warmup_steps=warmup,
        learning_rate=rate,
        save_checkpoints_steps=1,
        **spread,
    )
    assert len(ours) == steps

    update = pytorch_bert.google_adam(model)
    for completed, step in enumerate(ours):
        loss = hugging_face_loss(model, batch)
        loss.backward()
        if completed == 0:
            assert_gradients_agree(model, job, step["grad_norm"])
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert step["grad_norm"] == pytest.approx(norm.item(), rel=1e-3)
        update(pytorch_bert.google_rate(rate, completed, warmup, steps))
        model.zero_grad()
    assert ours[-1]["loss"] < 0.9 * ours[0]["loss"]

    with torch.no_grad():
        exported = hugging_face_loss(load_whole(job / "final"), batch).item()
        assert exported == pytest.approx(hugging_face_loss(model, batch).item(), rel=1e-4)


def assert_gradients_agree(model, job, our_norm):
    """After one step, Adam's first moment is a tenth of the clipped gradient."""
    moments = load_file(job / "checkpoint-1/optimizer.safetensors")
    theirs = {name: weight.grad.double() for name, weight in model.named_parameters()}
    assert {name for name in moments if name.startswith("m.")} == {f"m.{name}" for name in theirs}
    whole = torch.cat([gradient.flatten() for gradient in theirs.values()]).norm()
    for name, gradient in theirs.items():
        ours = moments[f"m.{name}"].double() * 10 * max(our_norm, 1.0)
        assert (ours - gradient).norm() <= 1e-4 * gradient.norm() + 1e-6 * whole, name


def test_books_train_through_two_workers_into_a_model_that_loads(tmp_path):
    hosts, job = tmp_path / "hosts.txt", tmp_path / "job"
    with programs.Worker(tmp_path / "a") as first, programs.Worker(tmp_path / "b") as second:
        hosts.write_text(first.hosts_line + second.hosts_line)
        metrics = launch(
            nodes=hosts,
            input_file=CORPUS / "books.txt",
            vocab_file=programs.bert_vocabulary(),
            dupe_factor=1,
            output_dir=job,
            arch="bert_tiny",
            num_train_steps=40,
            num_warmup_steps=4,
            learning_rate=2e-3,
            do_eval=True,
            max_eval_steps=2,
            eval_order="sequential",
        )
    assert [step["world_size"] for step in metrics] == [2] * 40
    assert metrics[-1]["masked_lm_loss"] < metrics[0]["masked_lm_loss"] - 2

    # The evaluation reads the first records in order, so Hugging Face can repeat it.
    model = load_whole(job / "final")
    load_whole(job / "checkpoint-40")
    batch = {name: rows[:16] for name, rows in pytorch_bert.read_records(job / "shards").items()}
    with torch.no_grad():
        losses = pytorch_bert.plain_losses(model, batch, *pytorch_bert.masked_rows(batch))
    results = dict(
        line.split(" = ") for line in (job / "eval_results.txt").read_text().splitlines()
    )
    ours = [float(results[key]) for key in ["masked_lm_loss", "next_sentence_loss"]]
    assert ours == pytest.approx([loss.item() for loss in losses], rel=1e-4)

    text = "Call me Ishmaël, unaffable 鲸."
    reference = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    assert AutoTokenizer.from_pretrained(job / "final")(text) == reference(text)


def test_records_from_googles_script_train_as_they_are(tmp_path):
    records, vocabulary = tmp_path / "tf_examples.tfrecord", programs.bert_vocabulary()
    script = [sys.executable, "-m", "bert.create_pretraining_data", "--dupe_factor=1"]
    files = [f"--output_file={records}", f"--vocab_file={vocabulary}"]
    text = first_lines(200, tmp_path / "text")
    subprocess.run([*script, f"--input_file={text}", *files], check=True, capture_output=True)
    metrics = launch(
        input_file=records,
        vocab_file=vocabulary,
        output_dir=tmp_path / "job",
        arch="bert_tiny",
        device="cpu",
        train_batch_size=8,
        num_train_steps=10,
        num_warmup_steps=1,
        learning_rate=2e-3,
    )
    assert metrics[-1]["masked_lm_loss"] < metrics[0]["masked_lm_loss"] - 0.5
    assert json.loads((tmp_path / "job/final/config.json").read_text())["vocab_size"] == 30522
    load_whole(tmp_path / "job/final")


def test_a_folder_saved_by_hugging_face_brings_its_own_tokenizer(tmp_path):
    perturbed_model("gelu").save_pretrained(tmp_path / "start")
    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    tokenizer.save_pretrained(tmp_path / "start")
    launch(
        input_file=programs.ROOT / "samples/sample.txt",
        init_checkpoint=tmp_path / "start",
        output_dir=tmp_path / "job",
        num_train_steps=1,
    )
    exported = AutoTokenizer.from_pretrained(tmp_path / "job/final")
    assert exported.get_vocab() == tokenizer.get_vocab()
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        saved = (tmp_path / "start" / name).read_bytes()
        assert (tmp_path / "job/final" / name).read_bytes() == saved
