"""Other tools' files and numbers: Google's BERT under TensorFlow, lmdb, PyTorch and TensorBoard."""

import argparse
import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import lmdb
import numpy as np
import pytest
import torch
from programs import BIN_DIR, ROOT
from safetensors.numpy import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tokenizers import BertWordPieceTokenizer
from transformers import BertConfig, BertForPreTraining

SAMPLE = ROOT / "samples/sample.txt"
CONFIG = {
    "vocab_size": 300,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 64,
    "type_vocab_size": 2,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def run(folder, program, line):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "XDG_CONFIG_HOME": str(folder)}
    command = [program, *line.split()]
    done = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def launch(folder, flags):
    return run(folder, BIN_DIR / "coord", f"launch --threads 1 {flags}")


def records(folder, files):
    lines = run(folder, BIN_DIR / "shard-tool", f"inspect --json {files}").stdout.splitlines()
    return [json.loads(line) for line in lines]


def metrics(job):
    return [json.loads(line) for line in (job / "metrics.jsonl").read_text().splitlines()]


def evaluation(job):
    lines = (job / "eval_results.txt").read_text().splitlines()
    return {key: float(value) for key, value in (line.split(" = ") for line in lines)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "text.txt").write_text(SAMPLE.read_text())
    tool = BIN_DIR / "shard-tool"
    run(folder, tool, "vocab text.txt --size 300 --output_file vocab.txt")
    sizes = "--max_seq_length 64 --max_predictions_per_seq 10 --dupe_factor 1"
    files = "--input_file text.txt --vocab_file vocab.txt --output_file records.tfrecord"
    run(folder, tool, f"create {files} {sizes}")
    run(folder, tool, "split records.tfrecord --shards 2 --output_dir shards")
    return folder


def test_ten_steps_agree_with_googles_model_and_optimizer(folder):
    """Every batch is all the records, so the order in which they are read does not matter."""
    script = Path(__file__).with_name("googles_bert.py")
    arguments = "config.json ./model.ckpt records.tfrecord 10 3 2e-3 google.npz"
    run(folder, sys.executable, f"{script} {arguments}")
    google = np.load(folder / "google.npz")
    batch = len(records(folder, "records.tfrecord"))
    flags = "--input_file shards --bert_config_file config.json --init_checkpoint model.ckpt"
    flags += " --num_train_steps 10 --num_warmup_steps 3 --learning_rate 2e-3 --ranks 2"
    flags += f" --train_batch_size {batch} --do_eval --eval_batch_size {batch} --max_eval_steps 1"
    assert "these tensors" not in launch(folder, f"{flags} --output_dir google").stderr

    keys = ["loss", "masked_lm_loss", "next_sentence_loss"]
    history = [[line[key] for key in keys] for line in metrics(folder / "google")]
    assert google["history"][-1, 0] < google["history"][0, 0] - 0.2
    np.testing.assert_allclose(history, google["history"], rtol=1e-4)
    results = evaluation(folder / "google")
    np.testing.assert_allclose([results[key] for key in keys], google["last"], rtol=1e-4)
    ours = load_file(folder / "google/final/model.safetensors")
    for name, theirs in {
        "bert.embeddings.word_embeddings.weight": google["bert/embeddings/word_embeddings"],
        "bert.embeddings.LayerNorm.weight": google["bert/embeddings/LayerNorm/gamma"],
        "bert.pooler.dense.weight": google["bert/pooler/dense/kernel"].T,
        "bert.encoder.layer.0.attention.self.query.weight": google[
            "bert/encoder/layer_0/attention/self/query/kernel"
        ].T,
        "cls.predictions.bias": google["cls/predictions/output_bias"],
    }.items():
        assert np.linalg.norm(ours[name] - theirs) <= 1e-4 * np.linalg.norm(theirs), name


def test_every_way_that_pytorch_saves_a_model_gives_the_same_evaluation(folder):
    torch.manual_seed(1)
    model = BertForPreTraining(BertConfig(**CONFIG, initializer_range=0.2)).to(torch.bfloat16)
    model.save_pretrained(folder / "sharded", max_shard_size="20KB")
    assert len(list((folder / "sharded").glob("*.safetensors"))) > 1
    model.float().save_pretrained(folder / "whole")
    legacy = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in model.state_dict().items()
    }
    for name, zipped in [("zipped", True), ("old", False)]:
        model.config.save_pretrained(folder / name)
        path = folder / name / "pytorch_model.bin"
        torch.save(legacy, path, _use_new_zipfile_serialization=zipped)
    results = []
    for name in ["whole", "sharded", "zipped", "old"]:
        flags = f"--input_file shards --init_checkpoint {name} --do_eval --max_eval_steps 2"
        assert "these tensors" not in launch(folder, f"{flags} --output_dir {name}-job").stderr
        results.append(evaluation(folder / f"{name}-job"))
    assert results == [results[0]] * 4


@pytest.mark.parametrize("version", [0, 1])
def test_an_lmdb_file_becomes_the_tokens_that_uni_core_would_see(folder, version):
    data = folder / f"data-{version}"
    data.mkdir()
    (data / "dict.txt").write_text((folder / "vocab.txt").read_text())
    lines = [line for line in SAMPLE.read_text().splitlines() if line]
    texts = [lines[n % len(lines)] * (100 if n % 500 == 0 else 1) for n in range(20_000)]
    options = {"subdir": False, "lock": False, "map_size": 1 << 28, "lib_version": version}
    with lmdb.open(str(data / "train.lmdb"), **options) as environment:
        # Several transactions leave stale pages behind, and this many keys need three levels.
        for start in range(3):
            with environment.begin(write=True) as transaction:
                for key in range(start, len(texts), 3):
                    transaction.put(str(key).encode(), pickle.dumps(texts[key], key % 6))
        assert environment.stat()["depth"] >= 3
    flags = "--arch bert_tiny --max-seq-len 16 --batch-size 2 --max-update 1 --disable-validation"
    launch(folder, f"{data.name} {flags} --save-dir {data.name}/job")

    tokenizer = BertWordPieceTokenizer(str(data / "dict.txt"), lowercase=True)
    known = {text: tokenizer.encode(text).ids[:16] for text in set(texts)}
    shards = " ".join(str(path.relative_to(folder)) for path in data.glob("job/shards/*.tfrecord"))
    found = sorted(record["input_ids"] for record in records(folder, shards))
    assert found == sorted(known[text] for text in texts)


def test_a_checkpoint_in_uni_cores_form_is_a_starting_point(folder):
    flags = "--dialect unicore --input_file text.txt --vocab_file vocab.txt --arch bert_tiny"
    flags += " --max-seq-len 16 --max_eval_steps 2 --do_eval"
    launch(folder, f"{flags} --max-update 1 --lr 1e-2 --save-dir first")
    weights = load_file(folder / "first/final/model.safetensors")
    model = {name: torch.from_numpy(values) for name, values in weights.items()}
    model["lm_head.weight"] = model["embed_tokens.weight"]
    state = {"args": argparse.Namespace(lr=[1e-4]), "model": model, "extra_state": np.ones(2)}
    torch.save(state, folder / "checkpoint_best.pt")
    done = launch(folder, f"{flags} --finetune-from-model checkpoint_best.pt --save-dir second")
    assert "these tensors" not in done.stderr
    assert evaluation(folder / "second")["loss"] == evaluation(folder / "first")["loss"]


def test_tensorboard_shows_each_step_once_and_every_evaluation(folder):
    flags = "--input_file shards --bert_config_file config.json --output_dir charted"
    flags += " --tensorboard-logdir charts --save_checkpoints_steps 2 --eval_every_steps 2"
    launch(folder, f"{flags} --max_eval_steps 1 --num_train_steps 3")
    for file in (folder / "charted/checkpoint-3").iterdir():
        file.write_bytes(b"")
    launch(folder, f"{flags} --max_eval_steps 1 --num_train_steps 5")

    train, valid = (EventAccumulator(str(folder / "charts" / name)) for name in ["train", "valid"])
    expected = metrics(folder / "charted")
    for key in ["loss", "masked_lm_loss", "learning_rate", "grad_norm"]:
        points = train.Reload().Scalars(key)
        assert [point.step for point in points] == [1, 2, 3, 4, 5]
        assert [point.value for point in points] == pytest.approx([line[key] for line in expected])
    points = valid.Reload().Scalars("loss")
    assert {2, 4, 5} <= {point.step for point in points}
    assert points[-1].value == pytest.approx(evaluation(folder / "charted")["loss"])
