"""Chooses between cuDNN's attention and FlashAttention, by trying both at the model's shapes."""

import traceback
from contextlib import AbstractContextManager

import torch
from pytorch_bert import Batch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .lean import Attend, Lean
from .timing import seconds_for

# cuDNN has no windows, so FlashAttention stays behind it.
BACKENDS = {
    "FlashAttention": [SDPBackend.FLASH_ATTENTION],
    "cuDNN": [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION],
}
# Rounding to bf16 makes about 0.004, and one key too many on each side of a window about 0.1.
TOLERANCE = 0.02


def preferring(name: str, dtype: torch.dtype) -> AbstractContextManager[None]:
    """In 16 bits there is no slow kernel to fall back on, so the peer cannot be weak unnoticed."""
    slow = [SDPBackend.MATH] if dtype == torch.float32 else []
    context: AbstractContextManager[None] = sdpa_kernel(BACKENDS[name] + slow, set_priority=True)
    return context


class Trial:
    """Random heads, and what attention makes of them in f32."""

    def __init__(self, lean: Lean, batch: Batch) -> None:
        config, ids = lean.model.config, batch["ids"]
        heads = config.num_attention_heads
        shared = getattr(config, "num_key_value_heads", heads)
        size = getattr(config, "head_dim", config.hidden_size // heads)
        self.heads, self.attentions = [heads, shared, shared], lean.attentions(batch)
        self.qkv, self.gradient = (
            torch.randn(*ids.shape, count, size, device=ids.device, dtype=lean.dtype)
            for count in (sum(self.heads), heads)
        )
        self.expected = self.results(torch.float32)

    def forward_and_back(self, attend: Attend, dtype: torch.dtype) -> list[Tensor]:
        qkv = self.qkv.to(dtype).detach().requires_grad_()
        parts = qkv.split(self.heads, -2)
        attended = attend(*parts)
        return [attended.detach(), *torch.autograd.grad(attended, parts, self.gradient.to(dtype))]

    def results(self, dtype: torch.dtype) -> list[Tensor]:
        return [part for attend in self.attentions for part in self.forward_and_back(attend, dtype)]

    def seconds(self) -> float:
        """Of the backend in force, which must first give the right values and gradients."""
        dtype = self.qkv.dtype
        for found, expected in zip(self.results(dtype), self.expected, strict=True):
            error = float((found - expected).norm() / expected.norm())
            if not error <= TOLERANCE:
                raise RuntimeError(f"attention differs from its f32 form by a relative {error:.2g}")
        return seconds_for(lambda _: self.results(dtype), 2, 10, self.qkv.device.type)


def fastest(lean: Lean, batch: Batch) -> str:
    trial, seconds = Trial(lean, batch), {}
    for name in BACKENDS if lean.can_use_cudnn else ["FlashAttention"]:
        try:
            with preferring(name, lean.dtype):
                seconds[name] = trial.seconds()
        except RuntimeError:
            traceback.print_exc()
    if not seconds:
        raise RuntimeError("no fused attention works on this device")
    return min(seconds, key=seconds.__getitem__)
