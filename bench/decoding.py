"""The speed table's row for reading and decoding BERT's records on one thread."""

from collections.abc import Iterator

import programs
from goals import Options, Row

CARGO_TARGETS = ["--example", "time_reading"]
WORK = "reading and decoding shards of length 128 on one core"
RECORDS = 500_000


def rows(options: Options) -> Iterator[Row]:
    if not options.wants(WORK):
        return
    shards = programs.make_shards(options.corpus, options.scratch / "shards", 128, 5)
    files = sorted(shards.glob("*.tfrecord"))
    words = programs.command("examples/time_reading", RECORDS, *files)
    runs = [programs.run(words).split() for _ in range(options.rounds)]
    speeds = [RECORDS / float(seconds) for seconds, _ in runs]
    details = {"tokens_in_a_record": int(runs[0][1]) / RECORDS}
    yield Row(WORK, "", "records/s", 500_000, speeds, details=details)
