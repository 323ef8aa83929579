"""Jobs whose checkpoints outgrow their disk."""

import itertools
import shutil
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

import programs
from live_job import LiveJob, whole_lines
from namespaces import Namespace
from test_machine import fill, small_disk


def checkpoints(disk: Path) -> list[int]:
    return sorted(int(path.name.split("-")[1]) for path in disk.glob("checkpoint-*"))


def test_a_job_that_would_fill_its_disk_thins_out_its_checkpoints(
    job: LiveJob, namespace: Callable[..., Namespace]
) -> None:
    mounts, disk = small_disk(namespace, job.output_dir)
    flags = job.recipe | {"output_dir": job.output_dir, "keys": job.keys, "device": "cpu"}

    def launch(steps: int) -> str:
        own = {"num_train_steps": steps, "save_checkpoints_steps": 5}
        words = [*mounts.enter, *programs.command("coord", "launch", **flags | own)]
        ended = subprocess.run(words, capture_output=True, text=True, check=False, timeout=180)
        assert ended.returncode == 0, ended.stderr
        return ended.stderr

    assert "thinned" not in launch(10)
    (disk / "checkpoint-10" / "model.safetensors").write_text("damaged")
    (disk / "passed-over-checkpoint-7").mkdir()
    (disk / "passed-over-checkpoint-7" / "notes.txt").write_text("the user's own")
    said = launch(200)
    assert "the 39 to come will take" in said and "so old ones will be thinned out" in said

    events = whole_lines(disk / "events.jsonl")
    assert not [it for it in events if it["event"] in ("checkpoint_failed", "low_disk")]
    thinned = [it["reason"] for it in events if it["event"] == "thinned"]
    assert "passed-over-checkpoint-10" in thinned[0]
    assert [path.name for path in disk.glob("passed-over-*")] == ["passed-over-checkpoint-7"]
    steps = checkpoints(disk)
    assert steps[-2:] == [195, 200] and len(steps) >= 5
    assert max(b - a for a, b in itertools.pairwise([0, *steps])) <= 80, steps
    assert (disk / "final" / "model.safetensors").exists()
    usage = shutil.disk_usage(disk)
    assert usage.free > usage.total / 20


def start_on_small_disk(job: LiveJob, namespace: Callable[..., Namespace]) -> Path:
    mounts, disk = small_disk(namespace, job.output_dir)
    job.add_host()
    job.prefix = mounts.enter
    job.launch()
    job.output_dir = disk
    job.trains_on(1)
    return disk


def save(job: LiveJob) -> None:
    count = len(job.events("checkpoint"))
    job.coordinator.send_signal(signal.SIGUSR1)
    job.wait_for("a checkpoint", lambda: len(job.events("checkpoint")) > count)


def test_a_stop_is_saved_on_a_disk_that_something_else_has_filled(
    job: LiveJob, namespace: Callable[..., Namespace]
) -> None:
    disk = start_on_small_disk(job, namespace)
    for _ in range(5):
        save(job)
    before = checkpoints(disk)
    fill(disk)
    job.stop()
    after = checkpoints(disk)
    assert after[-1] == job.metrics()[-1]["step"] > before[-1] == after[-2]
    assert job.events("thinned")


def test_a_job_with_no_checkpoint_to_spare_says_that_room_is_short(
    job: LiveJob, namespace: Callable[..., Namespace]
) -> None:
    disk = start_on_small_disk(job, namespace)
    save(job)
    size = sum(path.stat().st_size for path in disk.glob("checkpoint-*/*"))
    (disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - 2 * size))
    save(job)
    job.wait_for("the warning", lambda: job.events("low_disk"))
    assert len(checkpoints(disk)) == 2 and not job.events("thinned")
