"""Faults that take a mount or a debugger's rights: full disks, a stuck thread, a flipped bit."""

import ctypes
import errno
import itertools
import json
import os
import signal
import struct
import time
from pathlib import Path

import pytest


def small_disk(namespace, folder):
    """Mounts 4 MB there for the programs that enter the namespace, and returns our way to it."""
    folder.mkdir()
    mounts = namespace("--mount")
    mounts.run(f"mount -t tmpfs -o size=4m none '{folder}'")
    return mounts, Path(f"/proc/{mounts.pid}/root{folder}")


def fill(disk):
    with pytest.raises(OSError) as full:
        (disk / "ballast").write_bytes(bytes(8 << 20))
    assert full.value.errno == errno.ENOSPC


@pytest.mark.parametrize("whose", ["out", "host-0"])
@pytest.mark.parametrize("zero_stage", [0, 3])
def test_a_full_disk_costs_a_checkpoint_and_nothing_else(job, namespace, whose):
    mounts, disk = small_disk(namespace, job.folder / whose)
    job.add_host(prefix=mounts.enter)
    job.add_host()
    job.prefix = mounts.enter
    job.launch(keep_checkpoint_max=2)
    if whose == "out":
        job.output_dir = disk
    job.trains_on(2)
    job.coordinator.send_signal(signal.SIGUSR1)
    first = job.output_dir / f"checkpoint-{job.await_event('checkpoint')['step']}"
    contents = {file.name: file.read_bytes() for file in first.iterdir()}

    # Room that is freed meanwhile would let the checkpoint through.
    job.wait_for("the worker's copy to go", lambda: not list(disk.glob("jobs-1/*/*-*-*")))
    fill(disk)
    job.coordinator.send_signal(signal.SIGUSR1)
    job.wait_for("a warning", lambda: "was not saved" in job.log.read_text())
    assert "No space left on device" in job.log.read_text()
    assert {file.name: file.read_bytes() for file in first.iterdir()} == contents
    assert list(job.output_dir.glob("checkpoint-*")) == [first]

    (disk / "ballast").unlink()
    job.wait_for("another try", lambda: len(job.events("checkpoint")) == 2)
    assert job.events("checkpoint")[1]["step"] > job.events("checkpoint_failed")[0]["step"]
    job.stop()
    assert len(job.events("join")) == 2
    assert not [path for path in disk.rglob("*") if "draft" in path.name or "scratch" in path.name]
    job.check_same_run()


def stop_main_thread(pid):
    """Tracing stops this one thread. Outside a system call it holds no lock of the heartbeat's."""
    libc, resume, seize, interrupt = ctypes.CDLL(None, use_errno=True), 7, 0x4206, 0x4207
    for request in itertools.chain([seize], itertools.repeat(resume)):
        for each in (request, interrupt):
            assert libc.ptrace(each, pid, None, None) == 0, os.strerror(ctypes.get_errno())
            time.sleep(0.002)
        assert os.WIFSTOPPED(os.waitpid(pid, 0)[1])
        if Path(f"/proc/{pid}/syscall").read_text().startswith("-1"):
            return


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_a_rank_whose_main_thread_stands_still_is_named_and_replaced(job):
    job.recipe["train_batch_size"] = 256
    for _ in range(3):
        job.add_host()
    job.launch(heartbeat_timeout=2)
    pids = job.trains_on(3)
    stop_main_thread(pids[1])
    job.wait_for("its end", lambda: os.waitpid(pids[1], os.WNOHANG)[0])
    loss = job.await_event("loss")
    assert loss["rank"] == 1
    assert "did not enter the collective" in loss["reason"] or "it hung" in loss["reason"]
    assert job.trains_on(3, without=[pids[1]])[::2] == pids[::2]
    job.stop()
    job.check_same_run()


def flip_a_weight(job, pid, name="bert.embeddings.word_embeddings.weight"):
    """With a learning rate of zero, the weights in memory are those of any checkpoint."""
    job.coordinator.send_signal(signal.SIGUSR1)
    folder = job.output_dir / f"checkpoint-{job.await_event('checkpoint')['step']}"
    stored = (folder / "model.safetensors").read_bytes()
    start = 8 + struct.unpack("<Q", stored[:8])[0]
    first, end = (start + at for at in json.loads(stored[8:start])[name]["data_offsets"])
    rows = (stored[at : at + 32] for at in range(first, end, 128))
    row = next(row for row in rows if len(set(row)) > 16)
    flipped = 0
    os.kill(pid, signal.SIGSTOP)
    with open(f"/proc/{pid}/mem", "r+b", buffering=0) as memory:
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            span, rights = line.split()[:2]
            start, end = (int(bound, 16) for bound in span.split("-"))
            contents = os.pread(memory.fileno(), end - start, start) if rights == "rw-p" else b""
            at = -1
            while (at := contents.find(row, at + 1)) >= 0:
                flipped += os.pwrite(memory.fileno(), bytes([row[0] ^ 1]), start + at)
    os.kill(pid, signal.SIGCONT)
    assert flipped


def test_a_replica_that_drifts_is_outvoted_and_healed(job):
    for _ in range(3):
        job.add_host()
    job.launch(learning_rate=0, checksum_steps=10)
    pids = job.trains_on(3)
    flip_a_weight(job, pids[2])
    assert job.await_event("loss", "weights differ")["rank"] == 2
    assert job.trains_on(3, without=[pids[2]], steps=30)[:2] == pids[:2]
    job.stop()
    assert len(job.events("loss")) == 1
    models = {path.read_bytes() for path in job.output_dir.glob("checkpoint-*/model.safetensors")}
    assert len(models) == 1


def test_two_replicas_that_differ_stop_the_job(job):
    for _ in range(2):
        job.add_host()
    job.launch(learning_rate=0, checksum_steps=10)
    flip_a_weight(job, job.trains_on(2)[1])
    assert job.coordinator.wait(120) == 1
    assert "no majority tells which are right" in job.log.read_text()
    assert len(list(job.output_dir.glob("checkpoint-*"))) == 1


def test_two_copies_of_a_piece_that_differ_stop_the_job(job):
    for _ in range(2):
        job.add_host()
    job.launch(learning_rate=0, checksum_steps=10, zero_stage=3)
    flip_a_weight(job, job.trains_on(2)[1])
    assert job.coordinator.wait(120) == 1
    assert "no majority tells which are right" in job.log.read_text()
    assert len(list(job.output_dir.glob("checkpoint-*"))) == 1


def test_a_sharded_rank_that_drifts_in_what_all_hold_is_outvoted_and_healed(job):
    for _ in range(3):
        job.add_host()
    # Gains that are all 1 could not be found in its memory.
    job.launch(zero_stage=0, num_train_steps=3, num_warmup_steps=0, learning_rate=0.1)
    assert job.coordinator.wait(120) == 0
    start = job.output_dir.rename(job.folder / "first") / "final"
    job.flags = {}
    job.launch(learning_rate=0, checksum_steps=10, zero_stage=3, init_checkpoint=start)
    pids = job.trains_on(3)
    flip_a_weight(job, pids[2], "bert.embeddings.LayerNorm.weight")
    assert job.await_event("loss", "weights differ")["rank"] == 2
    assert job.trains_on(3, without=[pids[2]], steps=30)[:2] == pids[:2]
    job.stop()
    models = {path.read_bytes() for path in job.output_dir.glob("checkpoint-*/model.safetensors")}
    assert len(models) == 1
