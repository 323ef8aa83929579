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
        """The operations of a step's products, forward and backward, on real tokens only."""
        layer = sum(12 * self.hidden**2 * n + 2 * self.hidden * n**2 for n in lengths)
        head = predictions * self.hidden * (self.hidden + self.vocabulary)
        return 6.0 * (self.layers * layer + head)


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
        """As for BERT. A query's products count only with the keys that it sees."""
        projected = 2 * (self.heads + self.key_value_heads) * self.head_size
        weights = self.hidden * (projected + 3 * self.intermediate)
        layer = sum(weights * n + self.heads * self.head_size * n * (n + 1) for n in lengths)
        return 6.0 * (self.layers * layer + predictions * self.hidden * self.vocabulary)


Model = Bert | Decoder

SMALL = Bert("a small BERT", 1, 64, 301)
TINY = Bert("BERT-tiny", 2, 128)
BASE = Bert("BERT-base", 12, 768)
LARGE = Bert("BERT-large", 24, 1024)

SMALL_DECODER = Decoder("a small decoder", "qwen3", 1, 32, 48, 2, 1, 128, 301)
TINY_DECODER = Decoder("a tiny decoder", "qwen3", 2, 256, 768, 4, 2, 128, 1000)
SMOLLM2 = Decoder("SmolLM2-135M", "llama", 30, 576, 1536, 9, 3, 64, 49152)
QWEN3 = Decoder("Qwen3-0.6B", "qwen3", 28, 1024, 3072, 16, 8, 128, 151936)
LLAMA_1B = Decoder("Llama 3.2 1B", "llama", 16, 2048, 8192, 32, 8, 64, 128256)
LLAMA_8B = Decoder("Llama 3 8B", "llama", 32, 4096, 14336, 32, 8, 128, 128256, is_tied=False)
