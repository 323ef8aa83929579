"""AdamW and its schedules against PyTorch and transformers, and LAMB and Uni-Core's Adam against
their published formulas, all applied to Hugging Face's BERT."""

import math
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import programs
import pytest
import pytorch_bert
import torch
import transformers
from safetensors.torch import load_file
from test_pytorch import first_lines, launch, own_keys, perturbed_model
from torch.optim.lr_scheduler import LambdaLR
from transformers.optimization import get_cosine_with_min_lr_schedule_with_warmup

__all__ = ["own_keys"]

STEPS, WARMUP = 8, 2


class Lamb:
    """You et al. 2020, algorithm 2, with the constants and the schedule of NVIDIA's BERT."""

    flags = (("optimizer_type", "lamb"), ("learning_rate", 2e-2))
    betas = (0.9, 0.999)

    def rate(self, completed):
        if completed < WARMUP:
            return 2e-2 * completed / WARMUP
        return 2e-2 * math.sqrt(1 - completed / STEPS)

    def change(self, name, weight, first, second, count):
        direction = (first / (1 - 0.9**count)) / ((second / (1 - 0.999**count)).sqrt() + 1e-6)
        if "LayerNorm" not in name and "bias" not in name:
            direction += 0.01 * weight
        norms = weight.norm(), direction.norm()
        return direction * (norms[0] / norms[1] if all(norms) else 1)


class UniCoreAdam:
    """Kingma and Ba 2015, in the faster form of their section 2, with decoupled weight decay.

    Epsilon and the decay are large, so that PyTorch's AdamW, or a corrected decay, would differ.
    """

    flags = (
        ("optimizer", "unicore_adam"),
        ("learning_rate", 1e-3),
        ("adam_betas", "(0.9, 0.98)"),
        ("adam_eps", 1e-4),
        ("weight_decay", 2),
        ("lr_scheduler", "polynomial_decay"),
        ("total_num_update", 12),
        ("end_learning_rate", 1e-4),
        ("power", 2),
    )
    betas = (0.9, 0.98)

    def rate(self, completed):
        if completed <= WARMUP:
            return 1e-3 * completed / WARMUP
        return 9e-4 * (1 - (completed - WARMUP) / (12 - WARMUP)) ** 2 + 1e-4

    def change(self, name, weight, first, second, count):
        size = math.sqrt(1 - 0.98**count) / (1 - 0.9**count)
        decays = weight.dim() > 1 and not name.endswith(".bias")
        return size * first / (second.sqrt() + 1e-4) + 2 * decays * weight


@pytest.mark.parametrize("optimizer", [Lamb(), UniCoreAdam()], ids=["lamb", "unicore_adam"])
def test_every_tensor_moves_as_the_formula_says(tmp_path, optimizer):
    shards = programs.make_shards(first_lines(40, tmp_path / "text"), tmp_path / "shards", 96, 1)
    batch, model = pytorch_bert.read_records(shards), perturbed_model("gelu")
    # LAMB has a rule of its own for a tensor of zeros.
    model.cls.predictions.bias.data.zero_()
    model.save_pretrained(tmp_path / "start")
    ours = launch(
        input_file=shards,
        init_checkpoint=tmp_path / "start",
        output_dir=tmp_path / "job",
        device="cpu",
        train_batch_size=len(batch["input_ids"]),
        num_train_steps=STEPS,
        num_warmup_steps=WARMUP,
        **dict(optimizer.flags),
    )
    assert len(ours) == STEPS

    weights = dict(model.named_parameters())
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    moments = {name: torch.zeros(2, *weight.shape) for name, weight in weights.items()}
    for completed, step in enumerate(ours):
        loss = sum(pytorch_bert.masked_losses(model, batch, *pytorch_bert.masked_rows(batch)))
        rate = optimizer.rate(completed)
        assert (step["loss"], step["learning_rate"]) == pytest.approx((loss.item(), rate), rel=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for name, weight in weights.items():
            first, second = moments[name]
            first.lerp_(weight.grad, 1 - optimizer.betas[0])
            second.lerp_(weight.grad.square(), 1 - optimizer.betas[1])
            weight.data -= rate * optimizer.change(name, weight.data, first, second, completed + 1)
        model.zero_grad()

    final = load_file(tmp_path / "job/final/model.safetensors")
    for name, weight in weights.items():
        # A key's bias has no gradient but rounding noise, which both optimizers would magnify.
        if not name.endswith("key.bias"):
            assert (final[name] - weight).norm() < 1e-3 * (weight - start[name]).norm(), name


COSINE = transformers.get_cosine_schedule_with_warmup
FLOORED_COSINE = partial(get_cosine_with_min_lr_schedule_with_warmup, min_lr_rate=0.25)
WSD = partial(transformers.get_wsd_schedule, num_decay_steps=4, min_lr_ratio=0.1)


@pytest.mark.parametrize(
    ("flags", "schedule", "epsilon"),
    [
        ({"lr_scheduler": "cosine"}, COSINE, 1e-8),
        ({"lr_scheduler": "cosine", "min_lr_ratio": 0.25}, FLOORED_COSINE, 1e-6),
        ({"lr_scheduler": "wsd", "num_decay_steps": 4, "min_lr_ratio": 0.1}, WSD, 1e-4),
    ],
    ids=["cosine", "floored_cosine", "wsd"],
)
def test_adamw_is_pytorchs_also_across_a_resume(
    tmp_path: Path, flags: dict[str, object], schedule: Callable[..., LambdaLR], epsilon: float
) -> None:
    """The larger epsilons and the decay are such that another place for either would show."""
    shards = programs.make_shards(first_lines(20, tmp_path / "text"), tmp_path / "shards", 64, 1)
    batch, model = pytorch_bert.read_records(shards), perturbed_model("gelu")
    model.save_pretrained(tmp_path / "start")
    run = partial(
        launch,
        input_file=shards,
        init_checkpoint=tmp_path / "start",
        output_dir=tmp_path / "job",
        device="cpu",
        train_batch_size=len(batch["input_ids"]),
        num_train_steps=STEPS,
        num_warmup_steps=WARMUP,
        save_checkpoints_steps=3,
        optimizer="adamw",
        learning_rate=1e-3,
        adam_betas="0.8,0.999",
        adam_eps=epsilon,
        weight_decay=2,
        clip_norm=0.5,
        **flags,
    )
    run()
    for later in ("checkpoint-6", f"checkpoint-{STEPS}", "final"):
        shutil.rmtree(tmp_path / "job" / later)
    ours = run()
    assert len(ours) == STEPS

    weights = dict(model.named_parameters())
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    groups = [
        {"params": [it for it in weights.values() if it.dim() > 1], "weight_decay": 2},
        {"params": [it for it in weights.values() if it.dim() == 1], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, betas=(0.8, 0.999), eps=epsilon)
    scheduler = schedule(optimizer, num_warmup_steps=WARMUP, num_training_steps=STEPS)
    for step in ours:
        loss = sum(pytorch_bert.masked_losses(model, batch, *pytorch_bert.masked_rows(batch)))
        assert step["learning_rate"] == pytest.approx(scheduler.get_last_lr()[0], rel=1e-12)
        assert step["loss"] == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5) > 0.5
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()

    final = load_file(tmp_path / "job/final/model.safetensors")
    for name, weight in weights.items():
        if not name.endswith("key.bias"):
            assert (final[name] - weight).norm() < 1e-3 * (weight - start[name]).norm(), name
