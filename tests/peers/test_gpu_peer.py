"""The PyTorch that bench/gpu-check times, against Hugging Face's own models.

A CPU checks the arithmetic. Meta tensors take the calls that only CUDA can run.
"""

import copy
import json
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from unittest.mock import create_autospec

import pytest
import torch
from gpu_check import models
from gpu_check.peer import attention, backends, batches, hugging_face, loss, training
from gpu_check.peer.bert import LeanBert
from gpu_check.peer.llama import LeanLlama
from gpu_check.peer.modernbert import LeanModernBert
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

LENGTH, VOCABULARY = 24, 301
DECODER = models.Decoder("", "llama", 3, 64, 48, 4, 2, 16, VOCABULARY)
MODELS = {
    "bert": (models.Bert("", 3, 128, VOCABULARY), LeanBert),
    "modernbert": (models.ModernBert("", 4, 128, 48, VOCABULARY, reach=3), LeanModernBert),
    "llama": (DECODER, LeanLlama),
    "qwen2": (replace(DECODER, model_type="qwen2", is_tied=False), LeanLlama),
    "qwen3": (replace(DECODER, model_type="qwen3"), LeanLlama),
}
TIMED = ["bert", "modernbert", "llama"]


def records(count, is_masked):
    ids = torch.randint(1, VOCABULARY, (count, LENGTH))
    if not is_masked:
        return {"input_ids": ids, "input_mask": torch.ones_like(ids)}
    lengths, places = torch.randint(9, LENGTH + 1, (count, 1)), torch.arange(LENGTH)
    is_predicted = torch.arange(4) < torch.randint(1, 5, (count, 1))
    positions = (lengths - 1 - 2 * torch.arange(4)) * is_predicted
    return {
        "input_ids": ids * (places < lengths),
        "input_mask": (places < lengths).long(),
        "segment_ids": ((places >= lengths // 2) & (places < lengths)).long(),
        "masked_lm_positions": positions,
        "masked_lm_ids": torch.randint(VOCABULARY, (count, 4)),
        "masked_lm_weights": is_predicted.float(),
        "next_sentence_labels": torch.randint(2, (count, 1)),
    }


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK_ROWS", 8)
    torch.manual_seed(0)
    torch.compiler.reset()

    def build(name, device="cpu", dtype=torch.float32, how=None):
        """The fast model, three batches of padded records, and what it makes of them."""
        shape, kind = MODELS[name]
        (tmp_path / "config.json").write_text(json.dumps(shape.config()))
        model = hugging_face.build(tmp_path / "config.json", device)
        # Biases and gains start at 0 and 1, and small weights would leave attention nearly even.
        for weight in model.parameters():
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
        lean = kind(model, LENGTH, dtype, how)
        padded = [records(3, kind is not LeanLlama) for _ in range(3)]
        return lean, padded, [batches.on_device(it, device) for it in lean.prepare(padded)]

    return build


def gradients(model, value):
    names, weights = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(3 * value, weights), strict=True)) | {"loss": value}


@pytest.mark.parametrize(
    ("name", "how"),
    [*((name, None) for name in MODELS), *((name, "layers") for name in TIMED), ("llama", "whole")],
)
def test_a_fast_model_gives_hugging_faces_loss_and_gradients(name, how, build):
    lean, padded, prepared = build(name, how=how)
    model = lean.model.eval()
    for given, batch in zip(padded, prepared, strict=True):
        expected = gradients(model, model(**hugging_face.arguments(model, given)).loss)
        with torch.compiler.set_stance(force_backend="eager"):
            found = gradients(model, lean.loss(batch))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=5e-5)


def test_bert_drops_out_wherever_hugging_face_does(build):
    lean, padded, prepared = build("bert")
    with Recorder() as ours:
        lean.loss(prepared[0])
    with Recorder() as theirs:
        lean.model(**hugging_face.arguments(lean.model, padded[0]))
    rates = [[call[1][1:] for call in it.calls if "bernoulli" in call[0]] for it in (ours, theirs)]
    assert rates[0] == rates[1] == [(0.9,)] * (1 + 3 * 3)


@pytest.mark.parametrize("name", TIMED)
def test_steps_on_fixed_buffers_train_as_hugging_face_does_with_clipping(name, build):
    lean, padded, prepared = build(name)
    model = copy.deepcopy(lean.model.eval())
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-6)
    trainer = training.Trainer(lean.model, lean.dtype, 1e-3)
    step = training.graphed(partial(trainer.step, lean.loss), prepared[0])
    for given, batch in zip(padded, prepared, strict=True):
        expected = model(**hugging_face.arguments(model, given)).loss
        expected.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), 1) > 1
        optimizer.step()
        optimizer.zero_grad()
        torch.testing.assert_close(step(batch), expected, rtol=1e-4, atol=0)
    # The first moments show the size of the gradients, which the updates hide.
    ours, theirs = (
        [state["exp_avg"] for state in it.state.values()] for it in (trainer.optimizer, optimizer)
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)


class Recorder(TorchDispatchMode):
    """Each operator's name, its arguments with shapes for tensors, and if the host waits for it."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        shapes = tree_map_only(torch.Tensor, lambda it: (it.shape, it.dtype), args)
        if operator.namespace != "profiler":
            self.calls.append(
                (str(operator), shapes, torch.Tag.data_dependent_output in operator.tags)
            )
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", TIMED)
def test_every_step_makes_the_same_calls_and_reads_nothing_back(name, build):
    lean, _, prepared = build(name)
    trainer, steps = training.Trainer(lean.model, lean.dtype, 1e-3), []
    for batch in prepared:
        with Recorder() as recorder:
            trainer.step(lean.loss, batch)
        steps.append(recorder.calls)
    assert steps[1] == steps[2]
    assert not [call for call in steps[1] if call[2]]


@pytest.mark.parametrize(
    ("name", "graphs", "kernel", "calls"),
    [
        # The embeddings, each kind of layer, and the softmax.
        ("bert", 4, "aten._flash_attention_{}.default", 2),
        ("modernbert", 5, "torch_attn._varlen_attn{}.default", 3),
    ],
)
def test_in_bf16_a_masked_model_compiles_whole_around_the_fused_kernels(
    name, graphs, kernel, calls, build
):
    lean, _, prepared = build(name, "meta", torch.bfloat16, "layers")
    traced = {"forward": [], "backward": []}

    def keep(direction, graph, _):
        traced[direction].append(list(graph.graph.nodes))
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    keepers = {"fw_compiler": partial(keep, "forward"), "bw_compiler": partial(keep, "backward")}
    with torch.compiler.set_stance(force_backend=aot_autograd(**keepers)):
        for batch in prepared:
            lean.loss(batch).backward()
    assert len(traced["forward"]) == graphs
    assert {weight.grad.dtype for weight in lean.model.parameters()} == {torch.float32}
    for direction, kept in traced.items():
        nodes = [node for graph in kept for node in graph]
        suffix = direction if name == "bert" else "_backward" * (direction == "backward")
        fused = [node for node in nodes if str(node.target) == kernel.format(suffix)]
        assert len(fused) == calls
        products = [node for node in nodes if str(node.target).endswith("mm.default")]
        assert {node.meta["val"].dtype for node in products + [fused[0].args[0]]} == {lean.dtype}


@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_the_fused_kernels_get_the_models_dropout_and_windows(name, build):
    lean, _, prepared = build(name, "meta", torch.bfloat16)
    with Recorder() as recorder:
        lean.loss(prepared[0])
    operator = {"bert": torch.ops.aten._flash_attention_forward}.get(name)
    operator = (operator or torch.ops.torch_attn._varlen_attn).default
    names = [argument.name for argument in operator._schema.arguments]
    calls = [
        dict(zip(names, it[1], strict=False)) for it in recorder.calls if it[0] == str(operator)
    ]
    for call in calls:
        assert call["query"] == ((len(prepared[0]["ids"]), 2, 64), torch.bfloat16)
        assert call.get("cum_seq_q", call.get("cu_seq_q"))[1] == torch.int32
        assert (call["max_q"], call["max_k"], call["is_causal"]) == (LENGTH, LENGTH, False)
    if name == "bert":
        assert [call["dropout_p"] for call in calls] == [0.1] * 3
    else:
        assert [call["window_size"] for call in calls] == [[-1, -1], [3, 3], [3, 3], [-1, -1]]


def test_a_decoder_in_bf16_takes_a_fused_kernel_and_holds_a_chunk_of_logits(build):
    lean, padded, prepared = build("llama", dtype=torch.bfloat16)
    with backends.preferring("FlashAttention", lean.dtype), Recorder() as recorder:
        found = lean.loss(prepared[0])
        found.backward()
    expected = lean.model(**hugging_face.arguments(lean.model, padded[0])).loss
    torch.testing.assert_close(found, expected, rtol=5e-3, atol=0)
    assert sum("flash_attention" in call[0] for call in recorder.calls) == 2 * 3
    logits = Counter(call[1][0][0] for call in recorder.calls if "log_softmax" in call[0])
    assert logits == {(8, 320): 3 * LENGTH // 8}


def test_a_kernel_with_the_wrong_window_is_not_timed(build, monkeypatch):
    lean, _, prepared = build("modernbert", dtype=torch.bfloat16)

    def kernel(query, key, value, bounds, _, longest, __, window_size, error):
        reach = longest if window_size[0] < 0 else window_size[0] + error
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return attention.padded(query, key, value, bounds, longest, reach, 0.0)

    monkeypatch.setattr(attention, "varlen_attn", partial(kernel, error=0))
    assert backends.fastest(lean, prepared[0]) in backends.BACKENDS
    monkeypatch.setattr(attention, "varlen_attn", partial(kernel, error=1))
    with pytest.raises(RuntimeError, match="no fused attention works"):
        backends.fastest(lean, prepared[0])


def test_a_graph_is_captured_after_warming_up_and_then_only_replayed(monkeypatch):
    events = []
    graph, capture = create_autospec(torch.cuda.CUDAGraph), create_autospec(torch.cuda.graph)
    graph.return_value.replay.side_effect = lambda: events.append("replay")
    capture.side_effect = lambda *_, **__: nullcontext(events.append("capture"))
    for name, mock in {"CUDAGraph": graph, "graph": capture, "current_stream": str}.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    replay = training.captured(lambda: events.append("work") or len(events))
    assert replay() == replay() == 4
    assert events == ["work", "work", "capture", "work", "replay", "replay"]


def test_batches_keep_every_record_and_need_little_filler():
    torch.manual_seed(0)
    given = records(640, is_masked=True)
    dealt = batches.balanced(given, 32, 20)
    kept = [ids for batch in dealt for ids in batch["input_ids"].tolist()]
    assert sorted(kept) == sorted(given["input_ids"].tolist())
    for padded, batch in zip(dealt, batches.unpadded(dealt), strict=True):
        assert len(batch["ids"]) - padded["input_mask"].sum() < LENGTH + batches.ROUNDING


@pytest.mark.parametrize("seed", range(5))
def test_every_row_is_in_a_sequence_that_the_kernels_take(seed):
    torch.manual_seed(seed)
    for batch in batches.unpadded([records(12, is_masked=True) for _ in range(8)]):
        bounds = batch["cu_seqlens"]
        assert (bounds[0], bounds[-1]) == (0, len(batch["ids"]))
        assert 1 <= bounds.diff().min() <= bounds.diff().max() <= LENGTH
