"""shard-tool's tokenizers against Hugging Face's, and its Parquet against PyArrow's files."""

import json
import os
import random
import subprocess
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import hf_hub_download
from programs import BIN_DIR, ROOT
from tokenizers import Tokenizer

SHARD_TOOL = BIN_DIR / "shard-tool"
CORPUS = Path(os.environ.get("COORD_CORPUS_DIR", ROOT.parent / "shared/corpus"))

EDGE_CASES = [
    "We'll've  paid   20€, 'Tis I'M 1,234.5 x²½Ⅷ __init__ !!! ...",
    "first\n    indented\n\tand tabbed\tinside \t mixed\n no\xa0break wide\u3000space",
    "ΟΔΟΣ İstanbul ǅ ẞ ﬁn Ａｂｃ e\u0301 é private\ue000use x\U0002b820y かなカナ 한국어 👩‍👩‍👧",
    "form\x0cfeed zero\u200bwidth soft\xadhyphen next\x85line line\u2028separator",
    "a" * 100 + " " + "a" * 101 + " " + "ab" * 700,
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


def packed_documents(source, vocabulary, folder):
    """Each document's ids, sorted, since shards are shuffled."""
    shard_tool(
        *("create", "--input_file", source, "--vocab_file", vocabulary, "--output_dir", folder),
        *("--layout=packed", "--shards=1", "--max_seq_length=32768"),
    )
    (record,) = shard_tool("inspect", "--json", folder).splitlines()
    end = json.loads((folder / "manifest.json").read_text())["tokens"]["specials"]["end"]
    found = [[]]
    for token in json.loads(record)["input_ids"]:
        found.append([]) if token == end else found[-1].append(token)
    assert found.pop() == []
    return sorted(found)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("FacebookAI/roberta-base", "tokenizer.json"),
        ("FacebookAI/roberta-base", "vocab.json"),
        ("distilbert/distilgpt2", "tokenizer.json"),
        ("google-bert/bert-base-uncased", "tokenizer.json"),
        ("google-bert/bert-base-cased", "tokenizer.json"),
    ],
)
def test_ids_are_hugging_faces(documents, tmp_path, model, name):
    peer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    expected = sorted(peer.encode(text, add_special_tokens=False).ids for text in documents)
    if name == "vocab.json":
        hf_hub_download(model, "merges.txt")
    source = tmp_path / "text.txt"
    source.write_text("\n\n".join(documents), encoding="utf-8")
    assert packed_documents(source, hf_hub_download(model, name), tmp_path / "out") == expected

    if "bert-base" not in model:
        stored = Tokenizer.from_file(str(tmp_path / "out/tokenizer.json"))
        for text in [*documents, "a <mask> and <|endoftext|>"]:
            assert stored.encode(text).ids == peer.encode(text).ids


def test_a_sentencepiece_tokenizer_is_refused_by_name(tmp_path):
    vocabulary = hf_hub_download("google-t5/t5-small", "tokenizer.json")
    with pytest.raises(AssertionError, match="the model `Unigram` is not supported"):
        packed_documents(ROOT / "samples/sample.txt", vocabulary, tmp_path / "out")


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
