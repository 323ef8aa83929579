"""Attention without a mask, so that the fused kernels can take it. Heads are the second-last axis.

The kernels for variable lengths take only 16 bits. In f32, as on a CPU, `padded` takes their place.
"""

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention


def causal(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    attended = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return attended.transpose(1, 2)


def with_dropout(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, longest: int, dropout: float
) -> Tensor:
    """`varlen_attn` has no dropout, so this calls the FlashAttention operator beneath it.

    cuDNN is no choice here: PyTorch gives it only rates that are multiples of 1/16.
    """
    if query.dtype == torch.float32:
        return padded(query, key, value, cu_seqlens, longest, longest, dropout)
    return torch.ops.aten._flash_attention_forward.default(
        query, key, value, cu_seqlens, cu_seqlens, longest, longest, dropout, False, False
    )[0]


def windowed(
    query: Tensor, key: Tensor, value: Tensor, cu_seqlens: Tensor, longest: int, reach: int | None
) -> Tensor:
    """A query sees `reach` tokens to each side, or with None its whole sequence."""
    if query.dtype == torch.float32:
        return padded(query, key, value, cu_seqlens, longest, reach or longest, 0.0)
    window = (reach, reach) if reach else (-1, -1)
    return varlen_attn(
        query, key, value, cu_seqlens, cu_seqlens, longest, longest, window_size=window
    )


def padded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens: Tensor,
    longest: int,
    reach: int,
    dropout: float,
) -> Tensor:
    starts, ends = cu_seqlens[:-1].long(), cu_seqlens[1:].long()
    places, tokens = (torch.arange(count, device=query.device) for count in (longest, len(query)))
    rows = starts[:, None] + places
    distances = (places[:, None] - places).abs()
    # Padding sees itself, so that every query has a key.
    sees = (rows < ends[:, None])[:, None, None, :] & (distances <= reach) | (distances == 0)
    rows = rows.clamp(max=len(query) - 1)
    query, key, value = (part[rows].transpose(1, 2) for part in (query, key, value))
    attended = scaled_dot_product_attention(query, key, value, sees, dropout).transpose(1, 2)
    sequences = torch.bucketize(tokens, ends, right=True)
    return attended[sequences, tokens - starts[sequences]]
