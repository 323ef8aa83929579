"""Times a launch on many real workers on loopback, up to the end of its first step."""

import argparse
import tempfile
import time
from pathlib import Path

from live_job import LiveJob, small_recipe


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--runs", type=int, default=3)
    flags = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        LiveJob(Path(folder), small_recipe(Path(folder), shards=flags.workers)) as job,
    ):
        for _ in range(flags.workers):
            job.add_host()
        for run in range(flags.runs):
            job.output_dir, started = Path(folder) / f"run-{run}", time.time()
            job.launch()
            job.wait_for("the first step", job.metrics, poll=0.1)
            first = job.metrics()[0]
            print(f"{first['world_size']} ranks: step 1 ends after {first['time'] - started:.2f} s")
            job.stop()


if __name__ == "__main__":
    main()
