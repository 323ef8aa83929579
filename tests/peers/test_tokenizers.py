"""shard-tool's tokenizers against Hugging Face's, and its Parquet against PyArrow's files."""

import json
import os
import random
import subprocess
import unicodedata
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizer_families
from huggingface_hub import snapshot_download
from programs import BIN_DIR, ROOT
from transformers import AutoTokenizer

SHARD_TOOL = BIN_DIR / "shard-tool"
CORPUS = Path(os.environ.get("COORD_CORPUS_DIR", ROOT.parent / "shared/corpus"))

EDGE_CASES = [
    "We'll've  paid   20€, 'Tis I'M 1,234.5 x²½Ⅷ __init__ !!! ...",
    "first\n    indented\n\tand tabbed\tinside \t mixed\n no\xa0break wide\u3000space",
    "ΟΔΟΣ İstanbul ǅ ẞ ﬁn Ａｂｃ e\u0301 é private\ue000use x\U0002b820y かなカナ 한국어 👩‍👩‍👧",
    "form\x0cfeed zero\u200bwidth soft\xadhyphen next\x85line line\u2028separator",
    "a" * 100 + " " + "a" * 101 + " " + "ab" * 700,
]
AWKWARD_SPACES = [
    "\n\n  starts with blank lines\n\n\n\nand ends with spaces  \n \n",
    "def f(x):\r\n        return x  +   12345\r\n\t\tdone\rlone" + " " * 30 + "1\n\n2",
    " 中文。\n\n\u3000\u3000第二段，2024年 ！\n",
    "spelled [MASK] [unused7] <mask> <unk> <|im_start|>user |||IP_ADDRESS||| tokens",
    "control\x04\x1d\x00 bytes, it'S I'LL 'ſ",
]


def shard_tool(*words):
    done = subprocess.run([SHARD_TOOL, *words], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


@pytest.fixture(scope="module")
def documents():
    """Pieces of both corpora, few enough for one packed record."""
    chosen = []
    for name in ("books.txt", "languages.txt"):
        everything = (CORPUS / name).read_text(encoding="utf-8").strip().split("\n\n")
        for document in random.Random(0).sample(everything, 60):
            chosen.append("\n".join(line.strip() for line in document[:200].strip().split("\n")))
    return chosen + EDGE_CASES


@pytest.fixture(scope="module")
def corpora():
    """Both of them whole, awkward text, and documents that are tokenized in passages."""
    books, languages = (
        (CORPUS / name).read_text(encoding="utf-8").strip().split("\n\n")
        for name in ("books.txt", "languages.txt")
    )
    long = "\n\n".join(books[:40])[:72_000]
    return [*books, *languages, *EDGE_CASES, *AWKWARD_SPACES, long, long.replace("\n", " ")]


def assert_same_ids(texts, tokenizer, peer, folder, starts_documents=False):
    source = folder / "text.jsonl"
    source.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    shard_tool(
        *("create", "--input_file", source, "--tokenizer", tokenizer),
        *("--output_dir", folder / "out", "--layout=packed", "--shards=1"),
        "--max_seq_length=32768",
    )
    end = peer.sep_token_id if peer.eos_token_id is None else peer.eos_token_id
    ids = peer(texts, add_special_tokens=starts_documents, verbose=False).input_ids
    missing = Counter(map(tuple, ids))
    # Records are shuffled, and a document may reach from the end of one to the start of another.
    heads, tails = Counter(), Counter()
    for line in shard_tool("inspect", "--json", folder / "out").splitlines():
        runs = [[]]
        for token in json.loads(line)["input_ids"]:
            runs.append([]) if token == end else runs[-1].append(token)
        head, *whole, tail = map(tuple, runs)
        missing.subtract(whole)
        heads[head] += 1
        tails[tail] += 1
    assert not -missing, [peer.decode(ids)[:300] for ids in -missing][:3]
    for ids in missing.elements():
        cuts = (len(tail) for tail in +tails if ids[: len(tail)] == tail)
        cut = next((cut for cut in cuts if heads[ids[cut:]]), None)
        assert cut is not None, peer.decode(ids)[:300]
        tails[ids[:cut]] -= 1
        heads[ids[cut:]] -= 1
    assert not any(+heads) and not any(+tails)


def published(model):
    files = ["config.json", "*token*.json", "vocab.*", "merges.txt", "*.model"]
    return Path(snapshot_download(model, allow_patterns=files, ignore_patterns="*/*"))


@pytest.mark.parametrize(
    "model",
    [
        "distilbert/distilgpt2",
        "HuggingFaceTB/SmolLM2-135M",
        "answerdotai/ModernBERT-base",
        "FacebookAI/xlm-roberta-base",
        "google-bert/bert-base-chinese",
    ],
)
def test_a_hub_name_gives_the_ids_of_auto_tokenizer(corpora, tmp_path, model):
    assert_same_ids(corpora, model, AutoTokenizer.from_pretrained(published(model)), tmp_path)


@pytest.mark.parametrize("family", ["qwen", "llama_3", "llama_2", "llama_2_class"])
def test_todays_pipelines_give_the_ids_of_auto_tokenizer(corpora, tmp_path, family):
    folder = tokenizer_families.build(family, corpora[1500:], tmp_path / "tokenizer")
    peer = AutoTokenizer.from_pretrained(folder)
    assert_same_ids(corpora, folder, peer, tmp_path, starts_documents=True)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("FacebookAI/roberta-base", "tokenizer.json"),
        ("FacebookAI/roberta-base", "vocab.json"),
        ("google-bert/bert-base-uncased", "vocab.txt"),
        ("google-bert/bert-base-cased", "vocab.txt"),
        ("google-t5/t5-small", "tokenizer.json"),
    ],
)
def test_one_file_of_a_model_stands_for_all(documents, tmp_path, model, name):
    folder = published(model)
    peer = AutoTokenizer.from_pretrained(folder)
    assert_same_ids(documents + AWKWARD_SPACES, folder / name, peer, tmp_path)


@pytest.mark.parametrize("family", ["gpt2", "qwen", "bert"])
def test_the_fast_paths_treat_every_character_as_hugging_face_does(tmp_path, family):
    """Of the ideographs, syllables and private characters, every 97th stands for the rest."""
    alike = ("CJK UNIFIED", "HANGUL SYLLABLE")
    characters = [
        c
        for c in map(chr, [*range(0xD800), *range(0xE000, 0x33500), *range(0xE0000, 0xE0200)])
        if ord(c) % 97 == 0
        or not (unicodedata.name(c, "").startswith(alike) or unicodedata.category(c) == "Co")
    ]
    probes = [f"a{c}1{c}!{c}'{c}" for c in characters]
    texts = [" ".join(probes[start : start + 100]) for start in range(0, len(probes), 100)]
    folder = tokenizer_families.sensitive(family, characters, tmp_path / "tokenizer")
    assert_same_ids(texts, folder, AutoTokenizer.from_pretrained(folder), tmp_path)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (pa.string(), {}),
        (pa.large_string(), {"compression": "zstd", "row_group_size": 7, "use_dictionary": False}),
        (pa.string(), {"compression": "gzip", "data_page_version": "2.0", "data_page_size": 500}),
        (pa.string(), {"use_dictionary": False, "column_encoding": {"text": "DELTA_BYTE_ARRAY"}}),
    ],
)
def test_parquet_gives_the_text_that_pyarrow_wrote(documents, tmp_path, kind, options):
    texts = pa.array([*documents[:9], None, "", *documents[9:]], kind)
    pq.write_table(pa.table({"id": range(len(texts)), "text": texts}), tmp_path / "a", **options)
    shard_tool("split", tmp_path / "a", "--shards=1", "--output_dir", tmp_path / "out")
    found = (tmp_path / "out/shard-00000.txt").read_bytes().decode().split("\n\n")
    assert [text for text in found if text] == documents
