"""The BERT of Uni-Core's example, in plain PyTorch and without dropout.

Uni-Core is not published as a package, so this is written from its definition, with its names.
"""

import math

import torch
from torch import nn
from torch.nn.functional import gelu, linear


def bias_rows(positions):
    """For each query and key, the row of the relative position bias."""
    offset = torch.arange(positions)[None, :] - torch.arange(positions)[:, None]
    distance = offset.abs()
    far = 8 + torch.ceil(7 * torch.log(distance.clamp(min=8) / 8) / math.log(127 / 8)).long()
    signed = offset.sign() * torch.where(distance < 8, distance, far.clamp(max=15))
    return signed - signed.min()


class Block(nn.Module):
    def __init__(self, width, inner, heads, post_ln):
        super().__init__()
        self.heads, self.post_ln = heads, post_ln
        projections = {"in_proj": nn.Linear(width, 3 * width), "out_proj": nn.Linear(width, width)}
        self.self_attn = nn.ModuleDict(projections)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.fc1, self.fc2 = nn.Linear(width, inner), nn.Linear(inner, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def attend(self, rows, bias):
        parts = self.self_attn.in_proj(rows).unflatten(-1, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / math.sqrt(query.shape[-1]) + bias
        return self.self_attn.out_proj((scores.softmax(-1) @ value).transpose(1, 2).flatten(2))

    def forward(self, rows, bias):
        for branch, norm in [
            (lambda rows: self.attend(rows, bias), self.self_attn_layer_norm),
            (lambda rows: self.fc2(gelu(self.fc1(rows))), self.final_layer_norm),
        ]:
            rows = norm(rows + branch(rows)) if self.post_ln else rows + branch(norm(rows))
        return rows


class UniCoreBert(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, heads = config["hidden_size"], config["num_attention_heads"]
        block = (width, config["intermediate_size"], heads, config["post_ln"])
        self.rows = bias_rows(config["max_position_embeddings"])
        self.embed_tokens = nn.Embedding(config["vocab_size"], width)
        self.embed_positions = nn.Embedding(config["max_position_embeddings"], width)
        self.sentence_encoder = nn.ModuleDict(
            {
                "emb_layer_norm": nn.LayerNorm(width),
                "relative_attention_bias": nn.Embedding(32, heads),
                "layers": nn.ModuleList(Block(*block) for _ in range(config["num_hidden_layers"])),
                "final_layer_norm": nn.Identity() if config["post_ln"] else nn.LayerNorm(width),
            }
        )
        head = {"dense": nn.Linear(width, width), "layer_norm": nn.LayerNorm(width)}
        self.lm_head = nn.ModuleDict(head)
        self.lm_head.bias = nn.Parameter(torch.zeros(config["vocab_size"]))

    def forward(self, input_ids, attention_mask):
        """The logits of every token."""
        encoder, length = self.sentence_encoder, input_ids.shape[1]
        rows = self.embed_tokens(input_ids) + self.embed_positions.weight[:length]
        rows = encoder.emb_layer_norm(rows)
        bias = encoder.relative_attention_bias(self.rows[:length, :length]).permute(2, 0, 1)
        bias = torch.where(attention_mask[:, None, None, :].bool(), bias, -math.inf)
        for block in encoder.layers:
            rows = block(rows, bias)
        rows = self.lm_head.layer_norm(gelu(self.lm_head.dense(encoder.final_layer_norm(rows))))
        return linear(rows, self.embed_tokens.weight, self.lm_head.bias)
