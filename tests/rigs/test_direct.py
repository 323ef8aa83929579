"""Workers that can, or cannot, reach the job's folder, the shards and the bucket themselves."""

import os
import re
import signal
import struct
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import programs
import pytest
from fussy_store import DENIED, FussyStore
from live_job import Host, LiveJob, fetch, wait_until
from moto.s3.models import get_canned_acl
from namespaces import Namespace
from test_machine import small_disk

METRICS = {"metrics_listen": "127.0.0.1:0"}
KINDS = ("checkpoints", "weights", "blocks")
# The optimizer's file then takes several stretches.
WIDE = {"model_changes": '{"vocab_size": 70000}'}


def direct_bytes(host: Host) -> dict[str, int]:
    wait_until("the metrics' address", lambda: "metrics are at" in host.log.read_text())
    metrics = fetch(re.findall(r"metrics are at (\S+)", host.log.read_text())[0])
    found = re.findall(r'direct_bytes_total{kind="(\w+)"} (\d+)', metrics)
    return {kind: int(count) for kind, count in found}


def run(job: LiveJob, steps: int, **flags: object) -> None:
    job.launch(num_train_steps=steps, **flags)
    assert job.coordinator is not None and job.coordinator.wait(120) == 0, job.log.read_text()


def size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def test_a_worker_with_other_folders_of_the_same_names_is_streamed_to(
    job: LiveJob, namespace: Callable[..., Namespace]
) -> None:
    mounts, disk = small_disk(namespace, job.output_dir)
    mounts.run(f"mount -t tmpfs none '{job.folder}/shards'")
    for shard in (job.folder / "shards").glob("*.tfrecord"):
        Path(f"/proc/{mounts.pid}/root{shard}").write_bytes(shard.read_bytes()[::-1])
    host = job.add_host(prefix=mounts.enter, **METRICS)
    run(job, 2)
    run(job, 4)
    assert direct_bytes(host) == dict.fromkeys(KINDS, 0) and not list(disk.iterdir())
    job.check_same_run()


def test_a_worker_on_another_disk_copies_its_checkpoint_and_needs_no_room_to_resume(
    job: LiveJob, namespace: Callable[..., Namespace]
) -> None:
    mounts, _ = small_disk(namespace, job.folder / "host-0")
    host = job.add_host(prefix=mounts.enter, **METRICS)
    run(job, 2)
    run(job, 4)
    direct, state = direct_bytes(host), size(job.output_dir / "checkpoint-2")
    assert direct["checkpoints"] >= 2 * state and direct["weights"] >= state
    job.check_same_run()


def test_a_local_job_needs_room_for_a_checkpoint_only_once(
    job: LiveJob, namespace: Callable[..., Namespace]
) -> None:
    mounts, disk = small_disk(namespace, job.output_dir)
    flags = job.recipe | {"output_dir": job.output_dir, "keys": job.keys, "device": "cpu"}
    flags |= {"model_changes": '{"vocab_size": 6000}', "num_train_steps": 2}
    programs.run([*mounts.enter, *programs.command("coord", "launch", **flags)])
    assert size(disk / "checkpoint-2") > (4 << 20) / 2
    assert "checkpoint_failed" not in (disk / "events.jsonl").read_text()


def test_a_default_acl_reaches_the_checkpoint(job: LiveJob) -> None:
    owner, user, group, mask, others, nobody = 1, 2, 4, 16, 32, 65534
    entries = [(owner, 7, -1), (user, 5, nobody), (group, 0, -1), (mask, 5, -1), (others, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    job.output_dir.mkdir()
    try:
        os.setxattr(job.output_dir, "system.posix_acl_default", acl)
    except OSError:
        pytest.skip("this file system has no ACLs")
    host = job.add_host(**METRICS)
    run(job, 2)
    files = (job.output_dir / "checkpoint-2").iterdir()
    assert len({os.getxattr(file, "system.posix_acl_access") for file in files}) == 1
    assert direct_bytes(host)["checkpoints"] > 0


@pytest.mark.skipif(os.geteuid() != 0, reason="giving a folder away takes root")
def test_a_worker_writes_in_no_folder_of_another_user(job: LiveJob) -> None:
    host = job.add_host(**METRICS)
    job.launch()
    job.trains_on(1)
    (scratch,) = job.output_dir.glob(".coord-scratch/*/")
    os.chown(scratch, 65534, 65534)
    assert job.coordinator is not None
    job.coordinator.send_signal(signal.SIGUSR1)
    job.await_event("checkpoint")
    assert direct_bytes(host)["checkpoints"] == 0
    os.chown(scratch, 0, 0)
    job.stop()
    assert direct_bytes(host)["checkpoints"] > 0


@pytest.fixture
def store(job: LiveJob, monkeypatch: pytest.MonkeyPatch) -> Iterator[FussyStore]:
    """It holds the job's shards. Only the coordinator has its keys, and its own folders."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("AWS_", "COORD_S3_")):
            monkeypatch.delenv(name)
    own = job.folder / "own"
    own.mkdir()
    with closing(FussyStore()) as store:
        for shard in (job.folder / "shards").iterdir():
            store.put(f"shards/{shard.name}", shard.read_bytes())
        keys = ["AWS_ACCESS_KEY_ID=THEKEY", "AWS_SECRET_ACCESS_KEY=the-secret"]
        homes = [f"{name}={own}/{name}" for name in ["HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"]]
        job.prefix = ["env", f"AWS_ENDPOINT_URL={store.url}", *keys, *homes]
        job.flags = {"input_file": "s3://lab/shards", "output_dir": "s3://lab/job", **WIDE}
        yield store


def add_distant_host(job: LiveJob, namespace: Callable[..., Namespace]) -> Host:
    mounts = namespace("--mount")
    mounts.run(f"mount -t tmpfs none '{job.folder}/own'")
    return job.add_host(prefix=mounts.enter, **METRICS)


def test_a_worker_reads_blocks_and_weights_from_the_bucket_without_keys(
    job: LiveJob, store: FussyStore, namespace: Callable[..., Namespace]
) -> None:
    host = add_distant_host(job, namespace)
    run(job, 2)
    assert direct_bytes(host)["blocks"] > 0
    blocks = [it for it in store.calls if it.name == "GetObject" and it.key.endswith(".tfrecord")]
    assert len([it for it in blocks if not it.is_presigned]) <= 1 < len(blocks)

    run(job, 4)
    objects = store.objects("job")
    state = sum(len(objects[f"checkpoint-2/{it}.safetensors"]) for it in ["model", "optimizer"])
    assert direct_bytes(host)["weights"] == state

    run(job, 1, output_dir=job.folder / "own/next", init_checkpoint="s3://lab/job/final")
    assert direct_bytes(host)["weights"] == state + len(objects["final/model.safetensors"])
    written = [it.read_bytes() for it in job.folder.rglob("*") if it.is_file()]
    for contents in [*written, *store.objects("job").values()]:
        assert b"X-Amz-" not in contents and b"THEKEY" not in contents


def test_what_a_worker_cannot_read_from_the_bucket_is_streamed(
    job: LiveJob, store: FussyStore, namespace: Callable[..., Namespace]
) -> None:
    host = add_distant_host(job, namespace)
    store.refuse = lambda call: DENIED if call.is_presigned else None
    run(job, 2)
    run(job, 4)
    assert direct_bytes(host) == dict.fromkeys(KINDS, 0)
    refused = {Path(call.key).suffix for call in store.calls if call.is_presigned}
    assert refused >= {".tfrecord", ".safetensors"}
    assert "X-Amz-" not in job.log.read_text() + host.log.read_text()


def test_weights_that_change_in_the_bucket_never_reach_a_rank(
    job: LiveJob, store: FussyStore, namespace: Callable[..., Namespace]
) -> None:
    host = add_distant_host(job, namespace)
    run(job, 2)
    name = "checkpoint-2/optimizer.safetensors"
    objects = store.objects("job")
    spoilt = objects[name][:-4] + b"junk"
    store.refuse = lambda it: store.put(f"job/{name}", spoilt) if it.is_presigned else None
    run(job, 4)
    fetched = direct_bytes(host)["weights"] - len(objects["checkpoint-2/model.safetensors"])
    assert 0 < fetched < len(spoilt)


def test_a_public_bucket_is_read_with_no_signature(job: LiveJob, store: FussyStore) -> None:
    for name in store.objects("shards"):
        store.bucket.keys[f"shards/{name}"].set_acl(get_canned_acl("public-read"))
    job.prefix = [*job.prefix, "AWS_SKIP_SIGNATURE=true"]
    host = job.add_host(**METRICS)
    run(job, 2, output_dir=job.output_dir)
    assert direct_bytes(host)["blocks"] > 0
    assert not [call for call in store.calls if call.is_presigned or call.access_key]
