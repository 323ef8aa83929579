"""The Llama and ModernBERT models that are timed: their shapes, records and arithmetic."""

import json
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import programs

MASKED_SHARE = 0.15
# ModernBERT's layers between the global ones see so many tokens to each side.
GLOBAL_EVERY = 3
REACH = 64
HEAD_SIZE = 64
# Far more text than the timed steps read.
LINES = 10_000


@dataclass(frozen=True)
class Shape:
    arch: str
    layers: int
    hidden: int
    intermediate: int
    key_value_heads: int
    vocabulary: int
    tokenizer: str | None
    """On the hub. Without one, a BPE of the vocabulary's size is trained on the text."""

    @property
    def is_causal(self) -> bool:
        return self.arch.startswith("llama")

    def predictions(self, length: int) -> int:
        return length - 1 if self.is_causal else round(MASKED_SHARE * length)

    def scores(self, length: int) -> int:
        """The pairs of a query and a key that it sees, in one head of every layer."""
        if self.is_causal:
            return self.layers * length * (length + 1) // 2
        global_layers = len(range(0, self.layers, GLOBAL_EVERY))
        local = sum(min(length, at + REACH + 1) - max(0, at - REACH) for at in range(length))
        return global_layers * length**2 + (self.layers - global_layers) * local

    def operations(self, length: int) -> int:
        """Of a record's products, forward and backward. Nothing counts that coord leaves out or
        computes twice: masked scores, and the end of ModernBERT's last layer where no head reads it."""
        hidden = self.hidden
        predictions = self.predictions(length)
        qkv = hidden * (hidden + 2 * self.key_value_heads * HEAD_SIZE)
        rest = hidden * (hidden + 3 * self.intermediate)
        products = self.layers * length * (qkv + rest) + predictions * hidden * self.vocabulary
        if not self.is_causal:
            products += predictions * hidden**2 - (length - predictions) * rest
        return 6 * (products + 2 * hidden * self.scores(length))

    def recomputed_operations(self, length: int) -> int:
        """Attention whose memory is linear computes its scores again in the backward pass."""
        return 2 * self.hidden * self.scores(length)

    def coord_flags(self) -> dict[str, Any]:
        """A record is one sequence on both sides, which spares PyTorch a mask of documents."""
        changes = {"document_masking": False, "num_hidden_layers": self.layers}
        return {"optimizer": "adamw", "model_changes": json.dumps(changes)}

    def make_records(self, corpus: Path, folder: Path, length: int) -> Path:
        """A folder with one shard, of which every record but the last is full."""
        folder.mkdir()
        text = folder / "text.txt"
        with corpus.open("rb") as lines:
            text.write_bytes(b"".join(islice(lines, LINES)))
        tokenizer = self.tokenizer or folder / "tokenizer.json"
        if not self.tokenizer:
            sizes = {"kind": "bpe", "size": self.vocabulary, "output_file": tokenizer}
            programs.run(programs.command("shard-tool", "vocab", text, **sizes))
        files = {"input_file": text, "tokenizer": tokenizer, "output_dir": folder / "shards"}
        layout = {"layout": "packed", "max_seq_length": length, "shards": 1}
        programs.run(programs.command("shard-tool", "create", **files, **layout))
        return folder / "shards"


LLAMA_MINI = Shape("llama_mini", 4, 256, 768, 4, 8192, None)
LLAMA_135M = Shape("llama_135m", 30, 576, 1536, 3, 49_152, "HuggingFaceTB/SmolLM2-135M")
MODERNBERT = Shape("modernbert_base", 22, 768, 1152, 12, 50_368, "answerdotai/ModernBERT-base")
SHAPES = {shape.arch: shape for shape in [LLAMA_MINI, LLAMA_135M, MODERNBERT]}
