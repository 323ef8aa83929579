"""BERT on unpadded tokens. After the last attention, only the rows that the heads read go on."""

from functools import partial

import torch
from pytorch_bert import Batch
from torch import Tensor, nn
from transformers import PreTrainedModel

from . import attention
from .batches import unpadded
from .lean import Attend, Lean, layer_norm, linear


class LeanBert(Lean):
    can_use_cudnn = False

    def __init__(
        self, model: PreTrainedModel, length: int, dtype: torch.dtype, how: str | None
    ) -> None:
        super().__init__(model, length, dtype, how)
        self.embed, self.encode, self.finish = self.parts(embed, encode, finish)

    def prepare(self, batches: list[Batch]) -> list[Batch]:
        return unpadded(batches)

    def attentions(self, batch: Batch) -> list[Attend]:
        bounds = batch["cu_seqlens"]
        return [
            partial(attention.with_dropout, cu_seqlens=bounds, longest=self.length, dropout=0.0)
        ]

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        body = self.model.bert
        hidden = self.embed(body.embeddings, batch, self.dtype)
        *layers, last = body.encoder.layer
        for layer in layers:
            hidden = self.encode(layer, hidden, batch["cu_seqlens"], self.length)
        masked, loss = self.finish(last, body.pooler, self.model.cls, hidden, batch, self.length)
        return masked, loss


def embed(tables: nn.Module, batch: Batch, dtype: torch.dtype) -> Tensor:
    # A look-up's gradient would have every token add to the same two rows, atomically.
    first, second = tables.token_type_embeddings.weight.unbind()
    summed = torch.where(batch["segments"][:, None] == 0, first, second)
    summed = summed + tables.word_embeddings(batch["ids"])
    summed = summed + tables.position_embeddings(batch["positions"])
    return tables.dropout(layer_norm(summed, tables.LayerNorm)).to(dtype)


def attend(layer: nn.Module, hidden: Tensor, cu_seqlens: Tensor, longest: int) -> Tensor:
    own = layer.attention.self
    qkv = linear(hidden, own.query, own.key, own.value)
    query, key, value = qkv.unflatten(1, (3, own.num_attention_heads, -1)).unbind(1)
    dropout = own.dropout.p if own.training else 0.0
    return attention.with_dropout(query, key, value, cu_seqlens, longest, dropout).flatten(1)


def add_norm(output: nn.Module, rows: Tensor, residual: Tensor) -> Tensor:
    return layer_norm(output.dropout(linear(rows, output.dense)) + residual, output.LayerNorm)


def feed_forward(layer: nn.Module, attended: Tensor, hidden: Tensor) -> Tensor:
    middle = add_norm(layer.attention.output, attended, hidden)
    widened = layer.intermediate.intermediate_act_fn(linear(middle, layer.intermediate.dense))
    return add_norm(layer.output, widened, middle)


def encode(layer: nn.Module, hidden: Tensor, cu_seqlens: Tensor, longest: int) -> Tensor:
    return feed_forward(layer, attend(layer, hidden, cu_seqlens, longest), hidden)


def finish(
    layer: nn.Module, pooler: nn.Module, heads: nn.Module, hidden: Tensor, batch: Batch, length: int
) -> tuple[Tensor, Tensor]:
    """The last layer and the heads, up to the words' logits and the next-sentence loss."""
    attended = attend(layer, hidden, batch["cu_seqlens"], length)
    rows = torch.cat([batch["rows"], batch["firsts"]])
    selected = feed_forward(layer, attended[rows], hidden[rows])
    masked, firsts = selected.split([len(batch["rows"]), len(batch["firsts"])])
    answers = linear(linear(firsts, pooler.dense).tanh(), heads.seq_relationship)
    transform = heads.predictions.transform
    masked = transform.transform_act_fn(linear(masked, transform.dense))
    right_answers = answers.float().log_softmax(1).gather(1, batch["next_sentence"])
    return layer_norm(masked, transform.LayerNorm), -right_answers.mean()
