"""Budgets on the real machine code for A100 and H100, which show faults of speed without a card."""

import json
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import programs
import pytest
import sass
from real_nvrtc import compile_text, resources, source

ARCHITECTURES = [80, 90]
# A multiprocessor has 65,536 registers, so these leave room for 32, 24, 12 and 8 warps.
FULL, MOST, TWELVE_WARPS, EIGHT_WARPS = 64, 80, 168, 255
# The most registers, and the fewest of a thread's widest loads in flight in each streaming loop.
# One load is enough where all 64 warps fit, at 32 registers.
STREAMING = {
    "batched_sum_columns": (FULL, 4),
    "fused_partial_sums": (MOST, 16),
    "bias_activation": (FULL, 4),
    "activation_backward": (FULL, 2),
    "bias_gate": (MOST, 8),
    "gate_backward": (FULL, 3),
    "fused_add_norm": (MOST, 8),
    "fused_long_add_norm": (128, 8),
    "fused_add_norm_backward": (TWELVE_WARPS, 8),
    "fused_long_add_norm_backward": (EIGHT_WARPS, 8),
    "prepare_heads": (MOST, 2),
    "qk_norm_backward": (FULL, 4),
    "cross_entropy": (FULL, 4),
    "gather_rows": (32, 1),
    "dropout_rows": (32, 1),
    "scatter_pieces": (FULL, 4),
    "scatter_carried": (FULL, 10),
    "sum_of_squares": (32, 2),
    "adam_update": (FULL, 4),
    "lamb_direct": (MOST, 4),
    "lamb_descend": (FULL, 4),
    "muon_direct": (FULL, 4),
    "muon_normalise": (FULL, 2),
    "muon_descend": (FULL, 3),
    "round_for_wire": (32, 2),
    "widen_from_wire": (32, 1),
}
# Its widest loads are those of a binary search, each of which needs the one before.
STREAMED_BYTES = {"scatter_carried": 4}
# Each pass's products of a pair of tiles.
PASSES = {"attention": 2, "query_grad": 3, "key_value_grad": 4}
# The most registers, and for each pass the most instructions for each mma, without dropout and with.
ATTENTION = {
    "32": (TWELVE_WARPS, [(11.2, 22.1), (8.0, 15.4), (7.8, 13.2)]),
    "64": (TWELVE_WARPS, [(6.7, 12.2), (4.9, 8.6), (5.4, 8.2)]),
    "tall_64": (EIGHT_WARPS, [(5.6, 10.9), (4.1, 7.7), (4.2, 6.9)]),
    "128": (EIGHT_WARPS, [(4.5, 7.3), (3.3, 5.1), (4.1, 5.5)]),
    "biased_64": (EIGHT_WARPS, [(8.3, 13.7), (10.7, 14.4), (5.4, 8.1)]),
}
# Each turn of this unrolled loop may be its last, so the compiler puts a branch, and with it a wait,
# between any two loads.
SERIAL_LOOP = """
#pragma unroll {unroll}
    for (u64 row = blockIdx.y * WARPS + warp(); row < rows; row += gridDim.y * WARPS) {body}
"""


def with_serial_sums():
    """The kernels that every operation shares, with that loop in both stages of a sum."""
    text = source("BF16").partition('#line 1 "runs.cu"')[0]
    for unroll, body in [
        (4, "add(values + row * stride, sums);"),
        (16, "sum += own[row * stride];"),
    ]:
        loop = r"#pragma unroll 1\n    for \(u32 first = .*?\n    }\n"
        serial = SERIAL_LOOP.format(unroll=unroll, body=body)
        text, count = re.subn(loop, serial, text, count=1, flags=re.DOTALL)
        assert count == 1
    return text


def compiled(architecture, text):
    """Each kernel's instructions and its use of registers."""
    log, _, cubin = compile_text(13, architecture, text)
    return {name: (code, resources(log)[name]) for name, code in sass.disassemble(cubin).items()}


@pytest.fixture(scope="module")
def kernels():
    with ProcessPoolExecutor(len(ARCHITECTURES), get_context("spawn")) as pool:
        found = pool.map(compiled, ARCHITECTURES, [source("BF16")] * len(ARCHITECTURES))
        return dict(zip(ARCHITECTURES, found, strict=True))


def streaming_faults(kernels):
    for name in STREAMING.keys() & kernels.keys():
        (code, used), (registers, loads) = kernels[name], STREAMING[name]
        if used.registers > registers or used.spilled_bytes:
            yield f"{name} takes {used}"
        loops = sass.streaming_loops(code, STREAMED_BYTES.get(name))
        fewest = min(sass.loads_in_flight(code, loop) for loop in loops)
        if fewest < loads:
            yield f"{name} has {fewest} in flight, not {loads}"


def instructions_for_each_mma(name, code, dropout):
    kind, tall, size = re.fullmatch(rf"fused_({'|'.join(PASSES)})_(tall_)?\D*(\d+)", name).groups()
    # An mma multiplies 16 rows by 8 columns, over 16 terms.
    mma_of_a_tile = PASSES[kind] * (2 if tall else 1) * (64 // 8) * (int(size) // 16)
    return sass.instructions_for_each_mma(code, mma_of_a_tile, dropout)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_streaming_kernels_keep_their_loads_in_flight(kernels, architecture):
    assert STREAMING.keys() <= kernels[architecture].keys()
    assert list(streaming_faults(kernels[architecture])) == []


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_budgets_catch_sums_that_wait_for_each_load(architecture):
    assert sorted(streaming_faults(compiled(architecture, with_serial_sums()))) == [
        "batched_sum_columns has 1 in flight, not 4",
        "fused_partial_sums has 1 in flight, not 16",
    ]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("variant", ATTENTION)
def test_attention_keeps_to_its_registers_and_instructions(kernels, architecture, variant):
    registers, budgets = ATTENTION[variant]
    for kind, (undropped, dropped) in zip(PASSES, budgets, strict=True):
        name = f"fused_{kind}_{variant}"
        code, used = kernels[architecture][name]
        assert used.registers <= registers, name
        counts = [instructions_for_each_mma(name, code, dropout) for dropout in [False, True]]
        assert counts[0] <= undropped < counts[1] <= dropped, (name, counts)
        # A spill may cost a load for each tile, but none for each of its steps.
        step = min(sass.multiplying_loops(code), key=len)
        assert not any(code[at].opcode.startswith(("LDL", "STL")) for at in step), name


def test_the_ledger_counts_attentions_instructions_as_the_code_has_them(kernels, monkeypatch):
    counted = set()
    for off, dropout, model in [
        ("", True, "--arch bert_base"),
        ("tall_warps", True, "--arch bert_base"),
        ("", False, "--arch llama_135m"),
        ("tall_warps", False, "--arch llama_135m"),
        ("", False, "--arch qwen3_600m"),
        ("", True, '--arch bert_base --model_changes {"num_attention_heads":24}'),
        ("", True, "--arch unicore_bert_base"),
    ]:
        monkeypatch.setenv("COORD_PLAIN_KERNELS", off)
        flags = [*model.split(), "--card=H100", "--ledger", "--json"]
        plan = json.loads(programs.run(programs.command("coord", "plan", *flags)))
        entries = {it["kernel"]: it for it in plan["estimate"]["ledger"]["micro_batch"]}
        for name, entry in entries.items():
            if entry["instructions"]:
                counted.add(name)
                in_code = instructions_for_each_mma(name, kernels[90][name][0], dropout)
                in_ledger = entry["instructions"] / (entry["flops"] / (2 * 16 * 8 * 16))
                assert in_ledger == pytest.approx(in_code, rel=0.03), name
    assert len(counted) == len(PASSES) * len(ATTENTION)
