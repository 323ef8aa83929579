"""The models that the check trains."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Bert:
    name: str
    layers: int
    hidden: int
    vocabulary: int = 30522

    def config(self) -> dict[str, object]:
        return {
            "vocab_size": self.vocabulary,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.hidden // 64,
            "intermediate_size": 4 * self.hidden,
            "max_position_embeddings": 512,
            "type_vocab_size": 2,
            "hidden_act": "gelu_new",
        }

    def operations(self, lengths: list[int], predictions: int) -> float:
        """The operations of the products that coord computes, forward and backward.

        Padding does not count. After its attention, the last layer has only the rows that the
        heads read: the predictions, and each record's first token.
        """
        hidden, records, tokens = self.hidden, len(lengths), sum(lengths)
        attention = 3 * hidden**2 * tokens + 2 * hidden * sum(n**2 for n in lengths)
        later_rows = (self.layers - 1) * tokens + predictions + records
        heads = hidden * (predictions * (hidden + self.vocabulary) + records * (hidden + 2))
        return 6.0 * (self.layers * attention + 9 * hidden**2 * later_rows + heads)


@dataclass(frozen=True)
class ModernBert:
    name: str
    layers: int
    hidden: int
    intermediate: int
    vocabulary: int
    # Two layers in three see only so many tokens to each side.
    reach: int = 64

    def config(self) -> dict[str, object]:
        unused_tokens = [f"{name}_token_id" for name in ["bos", "eos", "cls", "sep"]]
        return dict.fromkeys(unused_tokens) | {
            "model_type": "modernbert",
            "vocab_size": self.vocabulary,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.hidden // 64,
            "local_attention": 2 * self.reach,
            "pad_token_id": 0,
        }

    def pairs(self, length: int) -> int:
        """Of a query and a key that it sees, in one head of every layer."""
        global_layers, reach = len(range(0, self.layers, 3)), min(self.reach, length - 1)
        in_window = length * (2 * reach + 1) - reach * (reach + 1)
        return global_layers * length**2 + (self.layers - global_layers) * in_window

    def operations(self, lengths: list[int], predictions: int) -> float:
        """As for BERT, but the head reads only the predictions."""
        hidden, tokens = self.hidden, sum(lengths)
        qkv = self.layers * 3 * hidden * tokens
        later = ((self.layers - 1) * tokens + predictions) * (hidden + 3 * self.intermediate)
        head = predictions * (hidden + self.vocabulary)
        return 6.0 * hidden * (qkv + 2 * sum(map(self.pairs, lengths)) + later + head)


@dataclass(frozen=True)
class Decoder:
    name: str
    model_type: str
    layers: int
    hidden: int
    intermediate: int
    heads: int
    key_value_heads: int
    head_size: int
    vocabulary: int
    is_tied: bool = True

    def config(self) -> dict[str, object]:
        return {
            "model_type": self.model_type,
            "vocab_size": self.vocabulary,
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.intermediate,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.key_value_heads,
            "head_dim": self.head_size,
            "max_position_embeddings": 32768,
            "tie_word_embeddings": self.is_tied,
        }

    def operations(self, lengths: list[int], predictions: int) -> float:
        """Every layer has all the rows. A query counts only with the keys that it sees."""
        projected = 2 * (self.heads + self.key_value_heads) * self.head_size
        weights = self.hidden * (projected + 3 * self.intermediate)
        layer = sum(weights * n + self.heads * self.head_size * n * (n + 1) for n in lengths)
        return 6.0 * (self.layers * layer + predictions * self.hidden * self.vocabulary)


Model = Bert | ModernBert | Decoder

SMALL = Bert("a small BERT", 1, 64, 301)
TINY = Bert("BERT-tiny", 2, 128)
BASE = Bert("BERT-base", 12, 768)
LARGE = Bert("BERT-large", 24, 1024)

SMALL_MODERNBERT = ModernBert("a small ModernBERT", 2, 64, 48, 301, reach=3)
MODERNBERT = ModernBert("ModernBERT-base", 22, 768, 1152, 50368)

SMALL_DECODER = Decoder("a small decoder", "qwen3", 1, 32, 48, 2, 1, 128, 301)
TINY_DECODER = Decoder("a tiny decoder", "qwen3", 2, 256, 768, 4, 2, 128, 1000)
LLAMA_135M = Decoder("llama_135m", "llama", 30, 576, 1536, 9, 3, 64, 49152)
QWEN2 = Decoder("Qwen2.5-0.5B", "qwen2", 24, 896, 4864, 14, 2, 64, 151936)
QWEN3 = Decoder("Qwen3-0.6B", "qwen3", 28, 1024, 3072, 16, 8, 128, 151936)
LLAMA_1B = Decoder("llama_1b", "llama", 16, 2048, 8192, 32, 8, 64, 128256)
LLAMA_8B = Decoder("Llama 3 8B", "llama", 32, 4096, 14336, 32, 8, 128, 128256, is_tied=False)
