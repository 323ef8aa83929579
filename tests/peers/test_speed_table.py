"""The arithmetic of bench/speed, which is too slow to run here."""

from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
import pytorch_bert
import pytorch_rotary
import speed_plot
import torch
from goals import Row
from rotary_models import LLAMA_135M, MODERNBERT, REACH, Shape
from torch.utils.flop_counter import FlopCounterMode
from training_sides import Records


def test_useful_operations_are_those_that_pytorch_counts_when_nothing_can_be_left_out():
    model, length = pytorch_bert.build("bert_tiny"), 16
    # PyTorch's counter does not know the CPU's fused attention.
    model.set_attn_implementation("eager")
    ids = torch.ones(1, length, dtype=torch.int64)
    batch = dict.fromkeys(["input_ids", "input_mask", "segment_ids", "next_sentence_labels"], ids)
    with FlopCounterMode(display=False) as counter:
        losses = pytorch_bert.masked_losses(model, batch, torch.arange(1, length), ids[0, 1:])
        sum(losses).backward()
    ours = Records(Path(), [(length, length - 1)]).mean_operations(layers=2, hidden=128)
    next_sentence = 6 * 2 * 128
    assert ours + next_sentence == counter.get_total_flops()


@pytest.mark.parametrize("shape", [LLAMA_135M, MODERNBERT], ids=lambda shape: shape.arch)
def test_useful_operations_of_rotary_models_are_pytorchs_less_what_is_masked(shape: Shape):
    shape = replace(
        shape, layers=4, hidden=128, intermediate=96, key_value_heads=2 - shape.is_causal
    )
    length = 2 * REACH + 22
    model = pytorch_rotary.build(shape)
    model.set_attn_implementation("eager")
    ids, rows, labels = pytorch_rotary.example(shape, torch.randint(1000, (1, length)))
    with FlopCounterMode(display=False) as counter:
        output = model.model(input_ids=ids, output_attentions=True)
        pytorch_rotary.head_loss(model, output.last_hidden_state, rows, labels).backward()
    counts = counter.get_flop_counts()
    rotary = sum(sum(it.values()) for name, it in counts.items() if name.endswith("rotary_emb"))
    masked = sum(int((layer[0, 0] == 0).sum()) for layer in output.attentions)
    unread = 0 if shape.is_causal else length - len(rows)
    left_out = 6 * 128 * (2 * masked + unread * (128 + 3 * 96))
    assert shape.operations(length) == counter.get_total_flops() - rotary - left_out


def test_rows_are_judged_and_drawn_in_the_direction_of_their_goal():
    rows = [
        Row("fast", "peer", "seq/s", 2, [4, 9, 5], [2, 3, 4]),
        Row("slow", "peer", "ms", 2, [4, 9, 5], [2, 3, 4], time=True),
        Row("lean", "peer", "MB", 0.6, [1], [2], ceiling=True),
        Row("large", "peer", "MB", 0.6, [3], [4], ceiling=True),
        Row("absent", "peer", "seq/s", 2, absent="no such instruction"),
    ]
    assert [row.is_missed() for row in rows] == [False, True, False, True, False]
    assert "2.00× (1.25× to 3.00×)" in rows[0].markdown()
    assert "no such instruction" in rows[4].markdown()
    dots = ElementTree.fromstring(speed_plot.draw("<cpu>", rows)).findall("{*}circle")
    assert [float(dot.get("cx")) >= speed_plot.place(1) for dot in dots] == [True, False] * 2
