"""--init_checkpoint against what PyTorch's own wrappers save, and against Hugging Face's cache."""

import argparse
import os
import subprocess
import sys

import programs
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from transformers import BertConfig, BertForPreTraining

SAMPLE = programs.ROOT / "samples/sample.txt"
TEXT = "the [MASK] of it"


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It is saved in `plain`; `saved` has its configuration and vocabulary, and no weights."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    torch.manual_seed(1)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "vocab_size": 300}
    config = BertConfig(num_hidden_layers=2, num_attention_heads=2, initializer_range=0.3, **sizes)
    model = BertForPreTraining(config)
    model.save_pretrained(tmp_path / "plain")
    config.save_pretrained(tmp_path / "saved")
    for folder in ["plain", "saved"]:
        vocabulary = tmp_path / folder / "vocab.txt"
        programs.run(
            programs.command("shard-tool", "vocab", SAMPLE, size=300, output_file=vocabulary)
        )
    return model


def launch(weights, job):
    flags = {"input_file": SAMPLE, "num_train_steps": 1, "train_batch_size": 4, "device": "cpu"}
    words = programs.command("coord", "launch", init_checkpoint=weights, output_dir=job, **flags)
    return subprocess.run(words, capture_output=True, text=True, check=False)


def compiled_and_distributed(model):
    layers = model.bert.encoder.layer
    layers[0], layers[1] = torch.compile(layers[0]), checkpoint_wrapper(layers[1])
    return torch.nn.parallel.DistributedDataParallel(torch.compile(model)).state_dict()


def lightning(model):
    loss = torch.nn.CrossEntropyLoss(weight=torch.ones(2))
    module = torch.nn.ModuleDict({"net": model, "criterion": loss})
    return {"epoch": 3, "model": "bert", "state_dict": module.state_dict()}


def deepspeed(model):
    return {"module": model.state_dict(), "args": argparse.Namespace(), "ds_version": "0.16"}


def nvidia(model):
    state = model.state_dict()
    for layer in ["intermediate", "pooler", "transform"]:
        state = {k.replace(f"{layer}.dense.", f"{layer}.dense_act."): v for k, v in state.items()}
    return {"model": state, "optimizer": torch.optim.Adam(model.parameters()).state_dict()}


def composer(model):
    return {"state": {"model": model.state_dict(prefix="model.")}, "rng": [torch.get_rng_state()]}


def in_parts(model):
    parts = {"encoder": model.bert.state_dict(), "cls": model.cls.state_dict()}
    return parts | {"loss": torch.tensor(2.5, dtype=torch.float64)}


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    "save", [compiled_and_distributed, lightning, deepspeed, nvidia, composer, in_parts]
)
def test_a_trainers_checkpoint_gives_the_loss_of_the_plain_model(tmp_path, model, save):
    torch.save(save(model), tmp_path / "saved/last.pt")
    losses = []
    for folder in ["plain", "saved"]:
        ended = launch(tmp_path / folder, tmp_path / f"{folder}-job")
        assert ended.returncode == 0, ended.stderr
        losses.append(programs.read_metrics(tmp_path / f"{folder}-job")[0]["loss"])
    assert losses[0] == losses[1]


def fsdp_shard(model):
    mesh = dist.init_device_mesh("cpu", (1,))
    return fully_shard(model, mesh=mesh).state_dict()


def zero_shard(model):
    return deepspeed(model) | {"module": {name: torch.empty(0) for name in model.state_dict()}}


def untied(model):
    return model.state_dict() | {"cls.predictions.decoder.weight": torch.randn(300, 16)}


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    ("save", "phrase"),
    [
        (fsdp_shard, "shard of an FSDP checkpoint"),
        (zero_shard, "zero_to_fp32.py"),
        (lambda model: deepspeed(model) | {"mp_world_size": 2}, "one of 2 model-parallel shards"),
        (lambda model: torch.optim.Adam(model.parameters()).state_dict(), "an optimizer's state"),
        (lambda model: model, "Save the state_dict()"),
        (untied, "decoder.weight differs"),
    ],
)
def test_what_is_not_the_whole_model_is_refused(tmp_path, model, save, phrase):
    file = tmp_path / "saved/last.pt"
    torch.save(save(model), file)
    words = programs.command("coord", "fill-mask", file, TEXT)
    filled = subprocess.run(words, capture_output=True, text=True, check=False)
    for ended in [launch(file, tmp_path / "job"), filled]:
        assert ended.returncode == 2
        assert phrase in ended.stderr
        assert str(file) in ended.stderr


@pytest.mark.parametrize("first", ["coord", "transformers"])
def test_each_client_loads_offline_what_the_other_has_cached(tmp_path, first):
    name = "google/bert_uncased_L-2_H-128_A-2"
    script = f"print(__import__('transformers').pipeline('fill-mask', {name!r})({TEXT!r})[0]['token_str'])"
    clients = {
        "coord": programs.command("coord", "fill-mask", name, TEXT, top=1),
        "transformers": [sys.executable, "-c", script],
    }
    words = []
    for offline, client in enumerate([clients.pop(first), *clients.values()]):
        variables = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": str(offline)}
        output = subprocess.check_output(client, env=variables, text=True)
        words.append(output.split()[-1])
    assert words[0] == words[1]


def test_no_weights_are_downloaded_for_a_model_that_cannot_be_trained(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    ended = launch("google-t5/t5-small", tmp_path / "job")
    assert ended.returncode == 2
    assert 'model_type named "t5"' in ended.stderr
    assert [file.name for file in tmp_path.glob("*/snapshots/*/*")] == ["config.json"]
