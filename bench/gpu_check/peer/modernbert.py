"""ModernBERT on unpadded tokens. After the last attention, only the masked rows go on.

Each layer ends with the norm that follows it, so that the residual sum fuses with that norm.
"""

from functools import partial
from itertools import pairwise

import torch
from pytorch_bert import Batch
from torch import Tensor, nn
from transformers import PreTrainedModel

from . import attention
from .batches import unpadded
from .lean import Angles, Attend, Lean, angle_tables, layer_norm, linear, rotate

# The residual stream, and its norm.
State = tuple[Tensor, Tensor]


class LeanModernBert(Lean):
    def __init__(
        self, model: PreTrainedModel, length: int, dtype: torch.dtype, how: str | None
    ) -> None:
        super().__init__(model, length, dtype, how)
        self.embed, self.encode, self.finish = self.parts(embed, encode, finish)
        reaches = {"full_attention": None, "sliding_attention": model.config.sliding_window}
        self.layer_types = {
            name: (angle_tables(model.model.rotary_emb, length, name), reaches[name])
            for name in model.model.rotary_emb.layer_types
        }

    def prepare(self, batches: list[Batch]) -> list[Batch]:
        return unpadded(batches)

    def attentions(self, batch: Batch) -> list[Attend]:
        windowed = partial(attention.windowed, cu_seqlens=batch["cu_seqlens"], longest=self.length)
        return [partial(windowed, reach=reach) for _, reach in self.layer_types.values()]

    def forward(self, batch: Batch) -> tuple[Tensor, float]:
        body = self.model.model
        stream = self.embed(body.embeddings, batch["ids"], self.dtype)
        # The first layer has no norm. Given one tensor twice, it would be compiled on its own.
        state = stream, stream.view_as(stream)
        for layer, following in pairwise(body.layers):
            kind = self.layer_types[layer.attention_type]
            state = self.encode(layer, following.attn_norm, state, batch, *kind)
        last = body.layers[-1]
        kind = self.layer_types[last.attention_type]
        return self.finish(last, body.final_norm, self.model.head, state, batch, *kind), 0.0


def embed(tables: nn.Module, ids: Tensor, dtype: torch.dtype) -> Tensor:
    return tables.drop(layer_norm(tables.tok_embeddings(ids), tables.norm)).to(dtype)


def attend(
    layer: nn.Module, normed: Tensor, batch: Batch, angles: Angles, reach: int | None
) -> Tensor:
    qkv = linear(normed, layer.attn.Wqkv)
    query, key, value = qkv.unflatten(1, (3, -1, layer.attn.head_dim)).unbind(1)
    cos, sin = (table[batch["positions"]] for table in angles)
    query, key = rotate(query, cos, sin), rotate(key, cos, sin)
    longest = len(angles[0])
    return attention.windowed(query, key, value, batch["cu_seqlens"], longest, reach).flatten(1)


def feed_forward(layer: nn.Module, norm: nn.Module, attended: Tensor, stream: Tensor) -> State:
    stream = stream + linear(attended, layer.attn.Wo)
    gate, up = linear(layer_norm(stream, layer.mlp_norm), layer.mlp.Wi).chunk(2, -1)
    stream = stream + linear(layer.mlp.drop(layer.mlp.act(gate) * up), layer.mlp.Wo)
    return stream, layer_norm(stream, norm)


def encode(
    layer: nn.Module, norm: nn.Module, state: State, batch: Batch, angles: Angles, reach: int | None
) -> State:
    stream, normed = state
    return feed_forward(layer, norm, attend(layer, normed, batch, angles, reach), stream)


def finish(
    layer: nn.Module,
    norm: nn.Module,
    head: nn.Module,
    state: State,
    batch: Batch,
    angles: Angles,
    reach: int | None,
) -> Tensor:
    (stream, normed), rows = state, batch["rows"]
    attended = attend(layer, normed, batch, angles, reach)
    _, masked = feed_forward(layer, norm, attended[rows], stream[rows])
    return layer_norm(head.act(linear(masked, head.dense)), head.norm)
