"""shard-tool against TensorFlow and Google's create_pretraining_data.py (bert-tensorflow)."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf
from programs import BIN_DIR, ROOT

SHARD_TOOL = BIN_DIR / "shard-tool"
CORPUS = Path(os.environ.get("COORD_CORPUS_DIR", ROOT.parent / "shared/corpus"))

EDGE_CASES = [
    "ΟΔΟΣ ΟΔΟΣ. Σ ΑΣ'Α İstanbul ǅ ẞ ﬁn Ａｂｃ",
    "a literal [MASK] and [CLS] and ##ing",
    "form\x0cfeed nul\x00byte zero\u200bwidth soft\xadhyphen re\ufffdplaced next\x85line",
    "line\u2028separator no\xa0break wide\u3000space mid\rline tab\tbed",
    "private\ue000use \u2e43dash x\U0002b820y \uf900 かなカナ 한국어 😀",
    "e\u0301 é \u0301 ≠ \u1fef \u037e a\u0323\u0307",
    "\u200b",
    "a" * 200 + " " + "a" * 201 + " " + "é" * 200,
    "\x1c \u3000",
    "after a line that only Python calls blank",
    "no newline at the end of the file",
]

# The package has no --do_whole_word_mask, so this puts the published rule into Google's script.
WITH_WHOLE_WORDS = """
from absl import app
from bert import create_pretraining_data as script

def mask(tokens, probability, most, vocabulary, rng):
    words = []
    for place, token in enumerate(tokens):
        if words and token.startswith("##"):
            words[-1].append(place)
        elif token not in ("[CLS]", "[SEP]"):
            words.append([place])
    rng.shuffle(words)
    quota = min(most, max(1, round(len(tokens) * probability)))
    masked, chosen = list(tokens), []
    for word in words:
        if len(chosen) + len(word) > quota:
            continue
        chosen += word
        for place in word:
            if rng.random() < 0.8:
                masked[place] = "[MASK]"
            elif rng.random() >= 0.5:
                masked[place] = vocabulary[rng.randint(0, len(vocabulary) - 1)]
    chosen.sort()
    return masked, chosen, [tokens[place] for place in chosen]

script.create_masked_lm_predictions = mask
app.run(script.main)
"""


def run(*command):
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def read_with_tensorflow(*paths):
    records = []
    for payload in tf.data.TFRecordDataset([str(path) for path in paths]).as_numpy_iterator():
        features = tf.train.Example.FromString(payload).features.feature
        records.append(
            {name: list(getattr(f, f.WhichOneof("kind")).value) for name, f in features.items()}
        )
    return records


def read_with_shard_tool(*paths):
    return [json.loads(line) for line in run(SHARD_TOOL, "inspect", "--json", *paths).splitlines()]


def sample_of(name, documents):
    everything = (CORPUS / name).read_text(encoding="utf-8").strip().split("\n\n")
    return "\n\n".join(random.Random(0).sample(everything, documents)) + "\n"


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    contents = {
        "books.txt": sample_of("books.txt", 30),
        "edges.txt": "\n".join(EDGE_CASES),
        "languages.txt": sample_of("languages.txt", 50),
    }
    for name, text in contents.items():
        (folder / name).write_bytes(text.encode())
    return ",".join(str(folder / name) for name in contents)


def creation_flags(texts, folder, casing):
    vocabulary = folder / "vocab.txt"
    run(SHARD_TOOL, "vocab", texts, "--size=8000", casing, "--output_file", vocabulary)
    return [f"--input_file={texts}", f"--vocab_file={vocabulary}", casing]


@pytest.mark.parametrize(
    ("casing", "settings"),
    [
        ("--do_lower_case=True", "--dupe_factor=2"),
        (
            "--do_lower_case=False",
            "--dupe_factor=2 --max_seq_length=512 --max_predictions_per_seq=76 --random_seed=0",
        ),
        (
            "--do_lower_case",
            (
                "--dupe_factor=1 --max_seq_length=30 --short_seq_prob=0.5 --masked_lm_prob=0.25"
                " --random_seed=-123456789012"
            ),
        ),
        ("--nodo_lower_case", "--dupe_factor=1 --do_whole_word_mask"),
    ],
)
def test_create_gives_googles_records(texts, tmp_path, casing, settings):
    flags = creation_flags(texts, tmp_path, casing) + settings.split()
    ours, googles = ([tmp_path / f"{who}{n}" for n in (0, 1)] for who in ("ours", "googles"))
    run(SHARD_TOOL, "create", *flags, "--output_file={},{}".format(*ours))
    script = ["-m", "bert.create_pretraining_data"]
    if "--do_whole_word_mask" in flags:
        flags.remove("--do_whole_word_mask")
        script = ["-c", WITH_WHOLE_WORDS]
    run(sys.executable, *script, *flags, "--output_file={},{}".format(*googles))

    expected = read_with_tensorflow(*googles)
    assert len(expected) > 500
    for found in (read_with_tensorflow(*ours), read_with_shard_tool(*googles)):
        for number, (record, wanted) in enumerate(zip(found, expected, strict=True)):
            assert record == wanted, f"record {number}"


def test_tensorflow_reads_shards_that_are_statistically_like_googles(texts, tmp_path):
    flags = creation_flags(texts, tmp_path, "--do_lower_case")
    run(SHARD_TOOL, "create", *flags, "--output_dir", tmp_path / "shards", "--shards=5")
    run(SHARD_TOOL, "create", *flags, "--output_file", tmp_path / "exact")
    sharded = read_with_tensorflow(*sorted(tmp_path.glob("shards/*.tfrecord")))
    assert sharded == read_with_shard_tool(tmp_path / "shards")
    exact = read_with_tensorflow(tmp_path / "exact")
    for feature in ("input_mask", "segment_ids", "masked_lm_weights", "next_sentence_labels"):
        ours, googles = (sum(sum(r[feature]) for r in rs) / len(rs) for rs in (sharded, exact))
        assert ours == pytest.approx(googles, rel=0.08), feature


def test_every_kind_of_feature_is_read(tmp_path):
    lists = {
        "bytes": {"bytes_list": {"value": ["héllo".encode(), b"\xff\x00"]}},
        "floats": {"float_list": {"value": [0.5, -2.0]}},
        "int64s": {"int64_list": {"value": [-(2**63), -1, 2**63 - 1]}},
        "none": {"int64_list": {}},
    }
    with tf.io.TFRecordWriter(str(tmp_path / "shard")) as writer:
        writer.write(tf.train.Example(features={"feature": lists}).SerializeToString())
    assert "1 records" in run(SHARD_TOOL, "verify", tmp_path / "shard")
    assert read_with_shard_tool(tmp_path / "shard") == [
        {
            "bytes": ["héllo", [255, 0]],
            "floats": [0.5, -2.0],
            "int64s": [-(2**63), -1, 2**63 - 1],
            "none": [],
        }
    ]


@pytest.mark.parametrize("compression", ["GZIP", "ZLIB"])
def test_tensorflows_compressed_shards_are_read(tmp_path, compression):
    plain, packed = ROOT / "tests/fixtures/shards/google.tfrecord", tmp_path / "shard"
    with tf.io.TFRecordWriter(str(packed), compression) as writer:
        for payload in tf.data.TFRecordDataset(str(plain)).as_numpy_iterator():
            writer.write(payload)
    expected = read_with_tensorflow(plain)
    assert read_with_shard_tool(packed) == expected
    assert f"{len(expected)} records" in run(SHARD_TOOL, "verify", packed)
    run(SHARD_TOOL, "split", packed, "--shards=2", "--output_dir", tmp_path / "two")
    assert read_with_tensorflow(*sorted(tmp_path.glob("two/*.tfrecord"))) == expected


@pytest.mark.parametrize("layout", ["pairs", "sentences", "packed"])
def test_tensorflow_reads_token_shards(tmp_path, layout):
    fixtures = ROOT / "tests/fixtures/shards"
    flags = ["--input_file", fixtures / "text.txt", "--vocab_file", fixtures / "vocab.txt"]
    run(SHARD_TOOL, "create", *flags, "--layout", layout, "--output_dir", tmp_path, "--shards=1")
    records = read_with_tensorflow(tmp_path / "shard-00000.tfrecord")
    assert len(records) > 3
    assert records == read_with_shard_tool(tmp_path)
