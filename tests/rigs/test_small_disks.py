"""The block cache on a disk that is far smaller than the data, and than --cache_gib."""

import shutil
import signal
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import programs
import pytest
from live_job import Host, LiveJob, wait_until
from namespaces import Namespace

DISK_BYTES = 3 << 20


def cached_bytes(disk: Path) -> int:
    total = 0
    for block in disk.glob("block-cache/*"):
        with suppress(FileNotFoundError):
            total += block.stat().st_size
    return total


@pytest.fixture
def disk(job: LiveJob, namespace: Callable[[str], Namespace]) -> Path:
    """The state folder of the job's only worker, once the job has read more than fits there."""
    state, shards = job.folder / "host-0", job.folder / "many"
    state.mkdir()
    mounts = namespace("--mount")
    mounts.run(f"mount -t tmpfs -o size={DISK_BYTES} none '{state}'")
    files = {
        "input_file": programs.ROOT / "samples/sample.txt",
        "vocab_file": job.folder / "vocab.txt",
        "output_dir": shards,
    }
    sizes = {"max_seq_length": 32, "max_predictions_per_seq": 5, "shards": 4, "dupe_factor": 200}
    programs.run(programs.command("shard-tool", "create", **files, **sizes))
    assert sum(shard.stat().st_size for shard in shards.glob("*.tfrecord")) > 2 * DISK_BYTES
    # Each record of a batch comes from another block.
    job.recipe |= {"input_file": shards, "train_batch_size": 128}
    job.list_host(Host(state, job.keys, prefix=mounts.enter, stream_only=True))
    job.launch()
    job.trains_on(1)
    return Path(f"/proc/{mounts.pid}/root{state}")


def test_the_cache_leaves_room_and_shrinks_as_the_disk_fills(job: LiveJob, disk: Path) -> None:
    assert DISK_BYTES / 3 < cached_bytes(disk) <= DISK_BYTES / 2
    (disk / "ballast").write_bytes(bytes(DISK_BYTES // 3))
    wait_until("a smaller cache", lambda: cached_bytes(disk) <= shutil.disk_usage(disk).free)
    assert job.coordinator is not None
    job.coordinator.send_signal(signal.SIGUSR1)
    job.await_event("checkpoint")
    job.stop()
    assert not job.events("checkpoint_failed")


@pytest.mark.parametrize("resumes", [False, True])
def test_the_cache_gives_way_to_the_next_jobs_checkpoint(
    job: LiveJob, disk: Path, resumes: bool
) -> None:
    job.stop()
    wider = job.folder / "wider.json"
    narrow = (job.folder / "bert.json").read_text()
    wider.write_text(narrow.replace('"intermediate_size": 48', '"intermediate_size": 1400'))
    output_dir = job.folder / "next"
    flags = job.recipe | {
        "input_file": job.folder / "shards",
        "bert_config_file": wider,
        "train_batch_size": 4,
        "output_dir": output_dir,
        "keys": job.keys,
    }
    if resumes:
        programs.run(programs.command("coord", "launch", **flags | {"num_train_steps": 1}))
    room = shutil.disk_usage(disk).free
    flags |= {"num_train_steps": 2, "nodes": job.folder / "hosts.txt"}
    programs.run(programs.command("coord", "launch", **flags))
    assert sum(it.stat().st_size for it in (output_dir / "checkpoint-2").iterdir()) > room
    assert "checkpoint_failed" not in (output_dir / "events.jsonl").read_text()
