"""Llama and its relatives, with each record as one text.

Each layer ends with the norm that follows it, so that the residual sum fuses with that norm.
"""

import torch
from pytorch_bert import Batch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from . import attention
from .batches import shifted
from .lean import Angles, Attend, Lean, angle_tables, linear, rotate

# The residual stream, and its norm.
State = tuple[Tensor, Tensor]


class LeanLlama(Lean):
    def __init__(
        self, model: PreTrainedModel, length: int, dtype: torch.dtype, how: str | None
    ) -> None:
        super().__init__(model, length, dtype, how)
        self.embed, self.decode = self.parts(embed, decode)
        self.angles = angle_tables(model.model.rotary_emb, length)

    def prepare(self, batches: list[Batch]) -> list[Batch]:
        return shifted(batches)

    def attentions(self, batch: Batch) -> list[Attend]:
        return [attention.causal]

    def forward(self, batch: Batch) -> tuple[Tensor, float]:
        body = self.model.model
        first, *norms = [layer.input_layernorm for layer in body.layers] + [body.norm]
        state = self.embed(body.embed_tokens, first, batch["ids"], self.dtype)
        for layer, norm in zip(body.layers, norms, strict=True):
            state = self.decode(layer, norm, state, self.angles)
        return state[1].flatten(0, 1), 0.0


def rms_norm(rows: Tensor, norm: nn.Module) -> Tensor:
    gain = norm.weight.to(rows.dtype)
    return functional.rms_norm(rows, rows.shape[-1:], gain, norm.variance_epsilon)


def embed(table: nn.Embedding, norm: nn.Module, ids: Tensor, dtype: torch.dtype) -> State:
    stream = table(ids).to(dtype)
    return stream, rms_norm(stream, norm)


def attend(own: nn.Module, normed: Tensor, angles: Angles) -> Tensor:
    projections = own.q_proj, own.k_proj, own.v_proj
    parts = linear(normed, *projections).split([part.out_features for part in projections], -1)
    query, key, value = (part.unflatten(-1, (-1, own.head_dim)) for part in parts)
    if hasattr(own, "q_norm"):
        query, key = rms_norm(query, own.q_norm), rms_norm(key, own.k_norm)
    attended = attention.causal(rotate(query, *angles), rotate(key, *angles), value)
    return linear(attended.flatten(2), own.o_proj)


def decode(layer: nn.Module, norm: nn.Module, state: State, angles: Angles) -> State:
    stream, normed = state
    stream = stream + attend(layer.self_attn, normed, angles)
    normed = rms_norm(stream, layer.post_attention_layernorm)
    gate, up = linear(normed, layer.mlp.gate_proj, layer.mlp.up_proj).chunk(2, -1)
    stream = stream + linear(layer.mlp.act_fn(gate) * up, layer.mlp.down_proj)
    return stream, rms_norm(stream, norm)
