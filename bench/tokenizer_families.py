"""Builds tokenizers with the pipelines of models whose own files need a licence agreement."""

import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as splitters
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

GENERIC = "PreTrainedTokenizerFast"


def split_bytes(tokenizer: Tokenizer, pattern: str) -> None:
    words = splitters.Split(Regex(pattern), "isolated")
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = splitters.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()


def save(tokenizer: Tokenizer, folder: Path, **config: object) -> Path:
    folder.mkdir(parents=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def build(family: str, texts: list[str], folder: Path, size: int = 8000) -> Path:
    """`llama_2_class` names Llama's class, with which transformers rebuilds the pipeline."""
    if family.startswith("llama_2"):
        kind = "LlamaTokenizer" if family == "llama_2_class" else GENERIC
        tokenizer = llama_2(texts, size)
        return save(tokenizer, folder, tokenizer_class=kind, bos_token="<s>", eos_token="</s>")
    is_qwen = family == "qwen"
    tokenizer = Tokenizer(models.BPE(ignore_merges=not is_qwen))
    digits = r"|\p{N}|" if is_qwen else r"|\p{N}{1,3}|"
    split_bytes(tokenizer, PRETOKENIZE_REGEX.replace(r"|\p{N}|", digits))
    alphabet = splitters.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    if is_qwen:
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
        return save(tokenizer, folder, tokenizer_class="Qwen2Tokenizer")
    start, end = "<|begin_of_text|>", "<|end_of_text|>"
    tokenizer.add_special_tokens([start, end])
    tokenizer.post_processor = starting_with(tokenizer, start)
    return save(tokenizer, folder, tokenizer_class=GENERIC, bos_token=start, eos_token=end)


def starting_with(tokenizer: Tokenizer, start: str) -> processors.TemplateProcessing:
    specials = [(start, tokenizer.token_to_id(start))]
    return processors.TemplateProcessing(f"{start} $A", f"{start} $A {start} $B", specials)


def llama_2(texts: list[str], size: int) -> Tokenizer:
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = splitters.Metaspace()
    first = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=first, limit_alphabet=1000, show_progress=False
    )
    learner.train_from_iterator(texts, trainer)
    learned = json.loads(learner.to_str())["model"]
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(
        models.BPE(learned["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    )
    tokenizer.add_special_tokens(first[:3])
    marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(marks)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.post_processor = starting_with(tokenizer, "<s>")
    return tokenizer


def sensitive(family: str, characters: list[str], folder: Path) -> Path:
    """One whose ids change wherever a character is cut off from an `a`, `1`, `!` or `'`."""
    if family == "bert":
        specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokens = [*specials, *characters, *(f"##{c}" for c in characters)]
        tokenizer = Tokenizer(models.WordPiece({token: id for id, token in enumerate(tokens)}))
        return save(tokenizer, folder, tokenizer_class="BertTokenizer")
    alphabet = sorted(splitters.ByteLevel.alphabet())
    merges = [(left, right) for left in "a1!'" for right in alphabet]
    tokens = [*alphabet, *map("".join, merges), "<|endoftext|>"]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = splitters.ByteLevel(add_prefix_space=False)
    kind = "Qwen2Tokenizer" if family == "qwen" else "GPT2Tokenizer"
    return save(tokenizer, folder, tokenizer_class=kind)
