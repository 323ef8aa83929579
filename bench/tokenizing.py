"""shard-tool against Hugging Face's tokenizers on the same threads, for each kind of pipeline.

Our side is a whole command, which also loads the tokenizer, reads the text and writes shards.
It exits with 1 if a goal is missed.
"""

import argparse
import json
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import tokenizer_families
from huggingface_hub import snapshot_download
from shards import Bench

FAST_GOAL = 3.0
GENERAL_GOAL = 0.8
# Two builds of the same speed differ by this much from run to run.
NOISE = 0.95

# Prints the seconds that encoding alone takes, without starting Python or reading the files.
HUGGING_FACE = """
import sys, time
from tokenizers import Tokenizer
tokenizer = Tokenizer.from_file(sys.argv[1])
documents = open(sys.argv[2], encoding="utf-8").read().split("\\n\\n")
start = time.perf_counter()
for first in range(0, len(documents), 500):
    tokenizer.encode_batch_fast(documents[first : first + 500], add_special_tokens=False)
print(time.perf_counter() - start)
"""


def published(model: str) -> Path:
    files = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    return Path(snapshot_download(model, allow_patterns=files))


def on_the_general_path(folder: Path) -> Path:
    """The same tokenizer with its pattern in brackets, which the fast path does not know."""
    copy = Path(shutil.copytree(folder, folder.with_name(f"{folder.name}-general")))
    file = json.loads((copy / "tokenizer.json").read_text())
    pattern = file["pre_tokenizer"]["pretokenizers"][0]["pattern"]
    pattern["Regex"] = f"(?:{pattern['Regex']})"
    (copy / "tokenizer.json").write_text(json.dumps(file))
    return copy


def against_tokenizers(bench: Bench, megabytes: float) -> None:
    text, documents = bench.text(megabytes), bench.corpus.read_text().split("\n\n")
    built = {
        family: tokenizer_families.build(family, documents, bench.scratch / family, 32_000)
        for family in ("qwen", "llama_3", "llama_2")
    }
    for name, folder, goal in [
        ("fast: BERT", published("google-bert/bert-base-uncased"), FAST_GOAL),
        ("fast: RoBERTa", published("FacebookAI/roberta-base"), FAST_GOAL),
        ("fast: ModernBERT", published("answerdotai/ModernBERT-base"), FAST_GOAL),
        ("fast: Qwen", built["qwen"], FAST_GOAL),
        ("fast: Llama 3", built["llama_3"], FAST_GOAL),
        ("general: Llama 3", on_the_general_path(built["llama_3"]), GENERAL_GOAL),
        ("general: Llama 2", built["llama_2"], GENERAL_GOAL),
        ("general: XLM-RoBERTa", published("FacebookAI/xlm-roberta-base"), GENERAL_GOAL),
    ]:
        peer = [sys.executable, "-c", HUGGING_FACE, str(folder / "tokenizer.json"), str(text)]
        seconds = statistics.median(float(bench.measure(peer).output.split()[-1]) for _ in range(3))
        (ours,) = bench.medians(
            bench.create(text, tokenizer=folder, output_dir=bench.out, layout="packed")
        )
        bench.ratio(f"{name} / tokenizers", ours, seconds, goal)


def against_other_build(bench: Bench, megabytes: float, program: Path) -> None:
    text = bench.text(megabytes)
    for model, layouts in [
        ("google-bert/bert-base-uncased", ["masked", "packed"]),
        ("FacebookAI/roberta-base", ["sentences", "packed"]),
    ]:
        for layout in layouts:
            flags = {"vocab_file": published(model), "layout": layout, "dupe_factor": 1}
            words = bench.create(text, output_dir=bench.out, **flags)
            ours, theirs = bench.medians(words, [str(program), *words[1:]])
            bench.ratio(f"{model.split('/')[1]}, {layout} / other", ours, theirs.seconds, NOISE)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="text with blank lines between documents")
    parser.add_argument("--against", type=Path, help="compare with this shard-tool instead")
    parser.add_argument("--megabytes", type=float, help="[default: 20, or 200 with --against]")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.corpus, Path(scratch), arguments.threads, arguments.rounds)
        if arguments.against:
            against_other_build(bench, arguments.megabytes or 200, arguments.against)
        else:
            against_tokenizers(bench, arguments.megabytes or 20)
    sys.exit(1 if bench.missed else 0)


if __name__ == "__main__":
    main()
