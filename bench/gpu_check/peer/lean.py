"""What the fast models share. Each computes Hugging Face's loss, from Hugging Face's weights.

Autocast would keep the norms' outputs and the residual stream in f32. Here, as in coord, every
activation has 16 bits, and each f32 weight is cast where it is used.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from pytorch_bert import Batch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from .loss import ChunkedLoss, softmax_gradient

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
Angles = tuple[Tensor, Tensor]


class Lean(ABC):
    """`how` it is compiled is "layers", "whole" or not at all."""

    can_use_cudnn = True

    def __init__(
        self, model: PreTrainedModel, length: int, dtype: torch.dtype, how: str | None
    ) -> None:
        self.model, self.length, self.dtype, self.how = model, length, dtype, how
        self.softmax = compiled(softmax_gradient) if how else softmax_gradient
        self.body = compiled(self.forward) if how == "whole" else self.forward

    def parts(self, *functions: Callable[..., Any]) -> list[Callable[..., Any]]:
        """Layers of one kind share one compilation, which takes a fraction of the time."""
        return [compiled(it) if self.how == "layers" else it for it in functions]

    @abstractmethod
    def prepare(self, batches: list[Batch]) -> list[Batch]:
        """Turns padded records into what `loss` reads."""

    @abstractmethod
    def attentions(self, batch: Batch) -> list[Attend]:
        """Each kind of attention that the layers call, without dropout."""

    @abstractmethod
    def forward(self, batch: Batch) -> tuple[Tensor, Tensor | float]:
        """The input of the output layer, with a row for each label, and any further loss."""

    def loss(self, batch: Batch) -> Tensor:
        hidden, further = self.body(batch)
        output = self.model.get_output_embeddings()
        targets = batch["labels"], batch["weights"]
        loss = ChunkedLoss.apply(hidden, output.weight, output.bias, *targets, self.softmax)
        return loss + further


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    result: Callable[..., Any] = torch.compile(function, dynamic=False)
    return result


def merged(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    return parts[0].to(dtype) if len(parts) == 1 else torch.cat([part.to(dtype) for part in parts])


def linear(rows: Tensor, *layers: nn.Linear) -> Tensor:
    """Several layers take one product, and give their outputs side by side."""
    weight = merged([layer.weight for layer in layers], rows.dtype)
    bias = None if layers[0].bias is None else merged([layer.bias for layer in layers], rows.dtype)
    return functional.linear(rows, weight, bias)


def layer_norm(rows: Tensor, norm: nn.LayerNorm) -> Tensor:
    bias = None if norm.bias is None else norm.bias.to(rows.dtype)
    return functional.layer_norm(rows, rows.shape[-1:], norm.weight.to(rows.dtype), bias, norm.eps)


def angle_tables(rotary: nn.Module, length: int, *layer_type: str) -> Angles:
    """The cosine and the sine for each position and pair of elements, with an axis for the heads."""
    frequencies = next(rotary.buffers())
    positions = torch.arange(length, device=frequencies.device)[None]
    cos, sin = rotary(frequencies, positions, *layer_type)
    pairs = cos.shape[-1] // 2
    return cos[0, :, None, :pairs].contiguous(), sin[0, :, None, :pairs].contiguous()


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.float().chunk(2, -1)
    halves = [first * cos - second * sin, second * cos + first * sin]
    return torch.cat([half.to(heads.dtype) for half in halves], -1)
