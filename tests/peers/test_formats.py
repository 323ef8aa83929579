"""shard-tool's readers against the files that PyArrow and Python's csv and json write."""

import csv
import json
import subprocess

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from programs import BIN_DIR, ROOT

TEXTS = ['"Go," he said;\nthen\the left.', "第一句。\n第二句。", 'a 5" disk', '"whole"', "NaN"]
ROWS = [*TEXTS[:2], None, "", *TEXTS[2:]]
IDS = [[11, 12, 13], [14], [15, 16]]


def shard_tool(*words):
    done = subprocess.run(
        [BIN_DIR / "shard-tool", *words], capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout


def texts_in(path, *flags):
    out = path.with_name("out")
    shard_tool("split", path, "--shards=1", "--output_dir", out, *flags)
    return (out / "shard-00000.txt").read_bytes().decode().removesuffix("\n\n").split("\n\n")


def write_stream(table, path, compression=None):
    options = pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(path, table.schema, options=options) as writer:
        writer.write_table(table, max_chunksize=2)


WRITERS = {
    "stream": write_stream,
    "stream-zstd": lambda table, path: write_stream(table, path, "zstd"),
    "feather": lambda table, path: pa.feather.write_feather(table, path, chunksize=2),
    "brotli": lambda table, path: pq.write_table(table, path, compression="brotli"),
    "lz4": lambda table, path: pq.write_table(table, path, compression="lz4", row_group_size=2),
}
COLUMNS = {
    "text": pa.array(ROWS),
    "large": pa.array(ROWS, pa.large_string()),
    "view": pa.array(ROWS, pa.string_view()),
    "dictionary": pa.array(ROWS).dictionary_encode(),
    "sentences": pa.array([text and text.split("\n") or None for text in ROWS]),
    "page": pa.array([{"id": 1, "body": text} for text in ROWS]),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("column", COLUMNS)
def test_columns_give_the_text_that_pyarrow_wrote(tmp_path, writer, column):
    WRITERS[writer](pa.table({"id": range(len(ROWS)), **COLUMNS}), str(tmp_path / "a"))
    field = "page.body" if column == "page" else column
    assert texts_in(tmp_path / "a", "--text_field", field) == TEXTS


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    "kind", [pa.list_(pa.int32()), pa.large_list(pa.int64()), pa.list_(pa.uint16(), 3)], ids=str
)
def test_input_ids_lose_their_padding(tmp_path, writer, kind):
    padded = [ids + [0] * (3 - len(ids)) for ids in IDS]
    mask = pa.array([[int(id > 0) for id in ids] for ids in padded], pa.list_(pa.int8()))
    table = pa.table({"attention_mask": mask, "input_ids": pa.array(padded, kind)})
    WRITERS[writer](table, str(tmp_path / "a"))
    vocabulary, out = ROOT / "tests/fixtures/shards/vocab.txt", tmp_path / "out"
    shard_tool(
        *("create", "--input_file", tmp_path / "a", "--vocab_file", vocabulary),
        *("--output_dir", out, "--layout=packed", "--shards=1"),
    )
    (record,) = shard_tool("inspect", "--json", out).splitlines()
    end = json.loads((out / "manifest.json").read_text())["tokens"]["specials"]["end"]
    found = [[]]
    for token in json.loads(record)["input_ids"]:
        found.append([]) if token == end else found[-1].append(token)
    assert sorted(found) == [[], *IDS]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    ("name", "delimiter", "encoding"),
    [("a.csv", ",", "utf-8-sig"), ("a.csv", ";", "utf-8"), ("a.txt", "\t", "utf-16")],
)
def test_tables_give_the_cells_that_python_wrote(tmp_path, quoting, name, delimiter, encoding):
    with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
        writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
        writer.writerows([("id", "text"), *enumerate(ROWS)])
    assert texts_in(tmp_path / name) == TEXTS


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_gives_the_fields_that_python_wrote(tmp_path, indent):
    rows = [{"score": float("-inf"), "text": text, "rank": float("nan")} for text in ROWS]
    (tmp_path / "a").write_text(json.dumps(rows, indent=indent))
    assert texts_in(tmp_path / "a") == TEXTS
