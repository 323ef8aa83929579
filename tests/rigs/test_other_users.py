"""What a second user of the machine can do to a job. Becoming that user takes root."""

import json
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import programs
import pytest
from live_job import LiveJob, small_recipe

NOBODY = 65534
pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="becoming another user takes root")


@pytest.fixture
def job() -> Iterator[LiveJob]:
    """Unlike pytest's own folders, this one is open to all."""
    umask = os.umask(0o022)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        shutil.copy(programs.BIN_DIR / "coord", folder)
        recipe = small_recipe(folder, shards=1)
        for path in [folder / "shards", *(folder / "shards").iterdir()]:
            path.chmod(0o755)
        with LiveJob(folder, recipe) as job:
            yield job
    os.umask(umask)


def as_other(*words: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        words,
        user=NOBODY,
        group=NOBODY,
        extra_groups=[],
        cwd="/",
        check=False,
        capture_output=True,
        text=True,
    )


def test_another_user_sees_the_true_state_and_can_hold_no_lock(job: LiveJob) -> None:
    def status() -> dict[str, object]:
        shown = as_other(job.folder / "coord", "status", job.output_dir, "--json")
        assert shown.returncode == 0, shown.stderr
        return dict(json.loads(shown.stdout))

    host = job.add_host()
    job.launch()
    job.trains_on(1)
    assert status()["state"] == "running"
    assert "page" not in status()
    refused = as_other(job.folder / "coord", "stop", job.output_dir)
    assert refused.returncode != 0
    assert "as the job's user" in refused.stderr
    assert "Permission denied" in as_other("ls", host.state_dir / "block-cache").stderr

    job.kill_coordinator()
    assert status()["state"] == "failed"
    host.kill()
    for lock in [job.output_dir / ".coord-lock", host.state_dir / "worker.lock"]:
        assert "Permission denied" in as_other("flock", "--nonblock", lock, "true").stderr
