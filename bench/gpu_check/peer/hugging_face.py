"""Hugging Face's own models, which hold the weights of every set-up."""

import json
from pathlib import Path

import torch
from pytorch_bert import Batch, masked_rows
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    BertConfig,
    BertForPreTraining,
    PreTrainedModel,
)

IGNORED = -100


def build(config: Path, device: str, **changes: object) -> PreTrainedModel:
    settings = json.loads(config.read_text()) | changes
    with torch.device(device):
        # Google's configuration names no type.
        if "model_type" not in settings:
            # Hugging Face's name for the same function that PyTorch has one kernel for.
            settings["hidden_act"] = "gelu_pytorch_tanh"
            return BertForPreTraining(BertConfig(**settings, attn_implementation="sdpa")).train()
        is_masked = settings["model_type"] == "modernbert"
        auto = AutoModelForMaskedLM if is_masked else AutoModelForCausalLM
        parsed = AutoConfig.for_model(**settings, use_cache=False)
        return auto.from_config(parsed, attn_implementation="sdpa").train()


def arguments(model: PreTrainedModel, records: Batch) -> Batch:
    """With these, the model computes its own loss on padded records."""
    ids = records["input_ids"]
    if "masked_lm_ids" not in records:
        return {"input_ids": ids, "labels": ids}
    rows, labels = masked_rows(records)
    labels = torch.full_like(ids.flatten(), IGNORED).index_put((rows,), labels).view_as(ids)
    given = {"input_ids": ids, "attention_mask": records["input_mask"], "labels": labels}
    if model.config.model_type == "bert":
        given["token_type_ids"] = records["segment_ids"]
        given["next_sentence_label"] = records["next_sentence_labels"][:, 0]
    return given
