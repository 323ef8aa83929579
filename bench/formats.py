"""Each input format's peak memory, and its time for each MB, through `shard-tool create`.

A size counts the bytes before compression. It exits with 1 if a goal is missed.
"""

import argparse
import csv
import io
import itertools
import json
import multiprocessing
import struct
import sys
import tempfile
from array import array
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from programs import bert_vocabulary
from shards import MAX_MEMORY_MB, MB, Bench, remove

LINES_IN_A_DOCUMENT = 20
# As `datasets` writes them.
ROWS_IN_A_BATCH = 1000


@dataclass
class Sample:
    """Documents that are repeated to a size."""

    corpus: Path
    vocabulary: Path
    megabytes: float

    def texts(self) -> list[str]:
        lines = [line for line in self.corpus.read_text(encoding="utf-8").split("\n") if line]
        starts = range(0, len(lines), LINES_IN_A_DOCUMENT)
        return ["\n".join(lines[start : start + LINES_IN_A_DOCUMENT]) for start in starts]

    def ids(self) -> list[list[int]]:
        """Each word's id, or else that of `the`, and `[SEP]` after each document."""
        tokens = self.vocabulary.read_text(encoding="utf-8").split("\n")
        ids = {token: number for number, token in enumerate(tokens)}
        words = (text.lower().split() for text in self.texts())
        return [[*(ids.get(word, ids["the"]) for word in each), ids["[SEP]"]] for each in words]

    def copies(self, size: int) -> int:
        return max(1, round(self.megabytes * MB / size))

    def write(self, path: Path, body: bytes, start: bytes = b"", end: bytes = b"") -> None:
        with path.open("wb") as file:
            file.writelines([start, *[body] * self.copies(len(body)), end])


def end_of_text(sample: Sample, path: Path) -> None:
    sample.write(path, "".join(f"{text}\n<|endoftext|>\n" for text in sample.texts()).encode())


def table(delimiter: str, sample: Sample, path: Path) -> None:
    rows = io.StringIO()
    csv.writer(rows, delimiter=delimiter).writerows(enumerate(sample.texts()))
    sample.write(path, rows.getvalue().encode(), f"id{delimiter}text\r\n".encode())


def json_array(sample: Sample, path: Path) -> None:
    """All on one line."""
    rows = "".join(json.dumps({"id": 1, "text": text}) + ", " for text in sample.texts())
    sample.write(path, rows.encode(), b"[", b'{"text": "The end."}]')


def json_ids(sample: Sample, path: Path) -> None:
    rows = "".join(json.dumps({"input_ids": ids}) + "\n" for ids in sample.ids())
    sample.write(path, rows.encode())


def columns(kind: str, sample: Sample, path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    if kind.endswith("ids"):
        rows = pa.table({"input_ids": pa.array(sample.ids(), pa.list_(pa.int32()))})
    else:
        rows = pa.table({"text": sample.texts()})
    rows = pa.concat_tables([rows] * sample.copies(rows.nbytes))

    def batches(size: int) -> Iterator[Any]:
        return (rows.slice(at, size).combine_chunks() for at in range(0, len(rows), size))

    if kind.startswith("parquet"):
        # Brotli's usual level would take most of the run to write.
        codec = {} if kind.endswith("ids") else {"compression": "brotli", "compression_level": 1}
        pq.write_table(rows, path, **codec)
        return
    if kind == "feather":
        # What `write_feather` does.
        options, size = pa.ipc.IpcWriteOptions(compression="lz4"), 1 << 16
        writer = pa.ipc.new_file(str(path), rows.schema, options=options)
    else:
        writer, size = pa.ipc.new_stream(str(path), rows.schema), ROWS_IN_A_BATCH
    with writer:
        for batch in batches(size):
            writer.write_table(batch)


def bare_ids(code: str, sample: Sample, path: Path) -> None:
    sample.write(path, array(code, itertools.chain(*sample.ids())).tobytes())


def llmc(sample: Sample, path: Path) -> None:
    ids = array("H", itertools.chain(*sample.ids()))
    count = len(ids) * sample.copies(2 * len(ids))
    sample.write(path, ids.tobytes(), struct.pack("<3i", 20240520, 1, count).ljust(1024, b"\0"))


def megatron(sample: Sample, path: Path) -> None:
    bare_ids("H", sample, path)
    lengths = array("i", map(len, sample.ids()))
    lengths *= sample.copies(2 * sum(lengths))
    offsets = array("q", itertools.accumulate((2 * count for count in lengths[:-1]), initial=0))
    header = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(lengths) + 1)
    lists = [lengths, offsets, array("q", range(len(lengths) + 1))]
    path.with_suffix(".idx").write_bytes(header + b"".join(each.tobytes() for each in lists))


FORMATS: dict[str, tuple[str, Callable[[Sample, Path], None]]] = {
    "endoftext": ("txt", end_of_text),
    "csv": ("csv", partial(table, ",")),
    "tsv": ("tsv", partial(table, "\t")),
    "json": ("json", json_array),
    "arrow": ("arrow", partial(columns, "arrow")),
    "feather": ("feather", partial(columns, "feather")),
    "parquet-brotli": ("parquet", partial(columns, "parquet")),
    "jsonl-ids": ("jsonl", json_ids),
    "arrow-ids": ("arrow", partial(columns, "arrow-ids")),
    "parquet-ids": ("parquet", partial(columns, "parquet-ids")),
    "megatron": ("bin", megatron),
    "llmc": ("bin", llmc),
    "uint16": ("bin", partial(bare_ids, "H")),
    "uint32": ("bin", partial(bare_ids, "I")),
}


def measure(bench: Bench, name: str, vocabulary: Path, sizes: list[float]) -> None:
    ending, write = FORMATS[name]
    folder = bench.scratch / "input"
    path = folder / f"corpus.{ending}"
    flags: dict[str, object] = {"vocab_file": vocabulary, "output_dir": bench.out}
    flags |= {"layout": "packed", "max_seq_length": 1024}
    if name.startswith("uint"):
        flags["input_format"] = name
    runs = []
    for size in sizes:
        folder.mkdir()
        # A command's peak memory counts that of the process which starts it.
        writer = multiprocessing.Process(
            target=write, args=(Sample(bench.corpus, vocabulary, size), path)
        )
        writer.start()
        writer.join()
        if writer.exitcode != 0:
            raise RuntimeError(f"cannot write {path}")
        runs.append(bench.measure(bench.create(path, **flags)))
        remove(folder)
    growth = (runs[-1].seconds / sizes[-1]) / (runs[0].seconds / sizes[0])
    figures = "; ".join(f"{run.memory_mb:4.0f} MB, {run.seconds:5.1f} s" for run in runs)
    is_met = growth < 1.5 and all(run.memory_mb < MAX_MEMORY_MB for run in runs)
    bench.goal(name, f"{figures}; time for each MB {growth:.2f}x (goal 1.5x)", is_met)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="English text with one sentence on each line")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--sizes-mb", type=float, nargs="+", default=[200, 2000])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--scratch", type=Path, help="a folder with 5 times the largest size free")
    arguments = parser.parse_args()
    vocabulary = bert_vocabulary()
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        bench = Bench(arguments.corpus, Path(scratch), arguments.threads, rounds=1)
        for name in arguments.formats:
            measure(bench, name, vocabulary, arguments.sizes_mb)
    sys.exit(1 if bench.missed else 0)


if __name__ == "__main__":
    main()
