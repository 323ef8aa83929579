"""What bench/gpu-check counts as work, and when it calls a goal met."""

import json

import programs
import pytest
import torch
from gpu_check import goals, models, paths
from gpu_check.goals import Measured
from gpu_check.processes import Failure
from torch.utils.flop_counter import FlopCounterMode
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    BertConfig,
    BertForPreTraining,
    ModernBertForMaskedLM,
)
from transformers.masking_utils import create_bidirectional_sliding_window_mask

# A pair of a query and a key is in six products, forward and back, of two operations a term.
OPERATIONS_A_PAIR = 6 * 2


def operations_of(forward):
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        forward().sum().backward()
    return counter.get_total_flops()


def test_berts_operations_are_counted_as_pytorch_counts_them():
    with torch.device("meta"):
        model = BertForPreTraining(BertConfig(**models.BASE.config(), attn_implementation="eager"))
    # Of each record, the first token and 75 predictions go on after the last attention.
    after_attention = model.bert.encoder.layer[-1].attention.output
    after_attention.register_forward_pre_hook(lambda _, rows: tuple(it[:, :76] for it in rows))

    def forward():
        output = model.bert(torch.zeros(2, 512, dtype=torch.int64))
        words, answers = model.cls(output.last_hidden_state[:, 1:], output.pooler_output)
        return words.sum() + answers.sum()

    assert models.BASE.operations([512, 512], 150) == operations_of(forward)


def test_modernberts_operations_are_counted_as_pytorch_counts_them():
    config = AutoConfig.for_model(**models.MODERNBERT.config(), attn_implementation="eager")
    with torch.device("meta"):
        model = ModernBertForMaskedLM(config)
    length, predictions, last = 300, 90, model.model.layers[-1]

    def forward():
        hidden = model.model(torch.zeros(1, length, dtype=torch.int64)).last_hidden_state
        return model.decoder(model.head(hidden[:, :predictions]))

    def unread_rows():
        return last.mlp(last.attn.Wo(torch.zeros(length - predictions, 768, requires_grad=True)))

    mask = create_bidirectional_sliding_window_mask(config, torch.zeros(1, length, 768), None)
    unseen = int((mask < 0).sum()) * config.layer_types.count("sliding_attention")
    skipped = operations_of(unread_rows) + unseen * 768 * OPERATIONS_A_PAIR
    assert models.MODERNBERT.operations([length], predictions) == operations_of(forward) - skipped
    assert models.MODERNBERT.pairs(40) == 22 * 40 * 40


def test_a_decoders_operations_are_counted_as_pytorch_counts_them():
    config = AutoConfig.for_model(**models.QWEN3.config())
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    theirs = operations_of(lambda: model(torch.zeros(1, 512, dtype=torch.int64)).logits)
    # Eager attention also computes the scores above the diagonal.
    unseen = 28 * 16 * (512 * 511 // 2) * 128 * OPERATIONS_A_PAIR
    assert models.QWEN3.operations([512], 512) + unseen == pytest.approx(theirs, rel=1e-4)


@pytest.mark.parametrize(
    ("model", "published"),
    [
        (models.LLAMA_135M, 134_515_008),
        (models.LLAMA_1B, 1_235_814_400),
        (models.QWEN2, 494_032_768),
    ],
)
def test_the_timed_decoders_have_their_published_sizes(model, published):
    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model.config()))
    assert built.num_parameters() == published


def verdicts(case, rates):
    return [goals.verdict(goal, Measured(rates, 5, 0, 1000)) for goal in case.goals]


@pytest.mark.parametrize(
    ("model", "length", "predictions"),
    [(models.BASE, 512, 77), (models.MODERNBERT, 1024, 300), (models.QWEN2, 1024, 1023)],
)
def test_coords_model_flops_are_those_operations(model, length, predictions, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(model.config()))
    flags = {"model_config": tmp_path / "config.json", "max_seq_length": length, "card": "H100"}
    flags |= {} if model is models.QWEN2 else {"max_predictions_per_seq": predictions}
    command = programs.command("coord", "plan", "--json", train_batch_size=2, **flags)
    estimate = json.loads(programs.run(command))["estimate"]
    counted = estimate["model_flops_per_second"] * estimate["step_seconds"]
    assert counted == pytest.approx(model.operations([length] * 2, 2 * predictions), rel=1e-4)


def test_a_goal_needs_both_fast_setups_and_takes_the_fastest_that_ran():
    case, rates = goals.CASES["speed"][0], {"coord": 140, "plain": 50, "compiled": 90}
    assert verdicts(case, rates) == [("-", "UNMEASURED"), ("70.0%", "met")]
    with pytest.raises(Failure, match="1.4x the strongest PyTorch is unmeasured"):
        case.meets_its_goals(Measured(rates, 5, 0, 1000))
    rates = {"coord": 140, "compiled": 90, "graphs": 100}
    case.meets_its_goals(Measured(rates, 5, 0, 1000))
    for setup in goals.SETUPS:
        assert verdicts(case, rates | {setup: 101})[0] == ("1.39x", "MISSED")
    with pytest.raises(Failure, match="57% of the matmul rate is missed"):
        case.meets_its_goals(Measured(rates, 4, 0, 1000))


def test_the_small_batch_is_held_to_cuda_graphs_and_qwen_to_llmq():
    small_batch, qwen = goals.CASES["speed"][-1], goals.CASES["decoder-speed"][-1]
    assert (small_batch.step_tokens, qwen.step_tokens) == (4096, 524_288)
    assert verdicts(small_batch, {"coord": 125, "compiled": 10}) == [("-", "UNMEASURED")]
    assert verdicts(small_batch, {"coord": 125, "graphs": 100}) == [("1.25x", "met")]
    assert verdicts(qwen, {"coord": 150_000}) == [("1.00x", "MISSED")]
    assert verdicts(qwen, {"coord": 150_001}) == [("1.00x", "met")]
    assert verdicts(qwen, {}) == [("-", "UNMEASURED")]


def test_gelus_epilogues_are_turned_off_on_hopper_and_on_before_it():
    def values(major):
        runs = paths.settings(major).values()
        return [" ".join(f"{name}={value}" for name, value in run.items()) for run in runs]

    names = ["merged_sums", "bias_sums", "gelu", "dgelu", "tuning", "tall_warps"]
    expected = ["", "", *(f"COORD_PLAIN_KERNELS={name}" for name in names)]
    assert values(9) == expected
    expected[4:6] = ["COORD_TRY_KERNELS=gelu", "COORD_TRY_KERNELS=gelu,dgelu"]
    assert values(8) == expected
