"""The worker's API as grpcurl sees it, knowing nothing but what reflection tells."""

import json
import re
import signal
import socket
import subprocess

import programs
import pytest
from live_job import LiveJob, small_recipe, wait_until

PROTOS = sorted((programs.ROOT / "proto/coord/v1").glob("*.proto"))
STANDARD = {
    "grpc.health.v1.Health",
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
}
CHECK = "grpc.health.v1.Health/Check"


def our_services():
    found = (re.findall(r"^service (\w+)", it.read_text(), re.MULTILINE) for it in PROTOS)
    return {f"coord.v1.{name}" for names in found for name in names}


def grpcurl(*words):
    return subprocess.run(
        ["grpcurl", *map(str, words)], capture_output=True, text=True, check=False
    )


class Worker:
    def __init__(self, folder, keys):
        flags = {"listen": "127.0.0.1:0", "health_listen": "127.0.0.1:0", "cpu_slots": 1}
        words = programs.command("coord-worker", state_dir=folder / "state", keys=keys, **flags)
        self.process = subprocess.Popen(words, stdout=subprocess.PIPE, text=True)
        self.address, self.plain = (self.process.stdout.readline().split()[-1] for _ in range(2))
        self.trust = ["-cacert", keys / "coordinator/ca.pem", "-authority", "coord-worker"]
        part = keys / "coordinator/coordinator"
        self.identity = ["-cert", f"{part}.pem", "-key", f"{part}.key"]
        self.protoset = folder / "all.protoset"
        self.call("describe", options=["-protoset-out", self.protoset])

    def call(self, *words, options=()):
        done = grpcurl(*self.trust, *self.identity, *options, self.address, *words)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def call_plainly(self, method):
        return grpcurl("-plaintext", "-protoset", self.protoset, self.plain, method)

    def health(self, service):
        request = json.dumps({"service": service})
        return json.loads(self.call(CHECK, options=["-d", request]))["status"]


@pytest.fixture
def job(tmp_path):
    with LiveJob(tmp_path, {}) as job:
        yield job


@pytest.fixture
def worker(job):
    worker = Worker(job.folder, job.keys)
    yield worker
    worker.process.kill()
    worker.process.communicate()


def test_grpcurl_lists_describes_and_calls_every_service(worker):
    assert set(worker.call("list").split()) == our_services() | STANDARD
    for service in ["", *our_services()]:
        assert worker.health(service) == "SERVING"
    assert "Holds the worker for one job" in worker.call("describe", "coord.v1.Worker")
    description = json.loads(worker.call("coord.v1.Worker/Describe"))
    assert (description["cpuSlots"], description["machine"]) == (1, socket.gethostname())


def test_only_health_is_served_without_a_key(worker):
    assert json.loads(worker.call_plainly(CHECK).stdout) == {"status": "SERVING"}
    assert "Unimplemented" in worker.call_plainly("coord.v1.Worker/Describe").stderr
    assert "does not support the reflection" in grpcurl("-plaintext", worker.plain, "list").stderr
    known = ["-protoset", worker.protoset, "-connect-timeout", 1]
    assert grpcurl(*worker.trust, *known, worker.address, CHECK).returncode != 0


def test_a_worker_that_drains_is_not_serving(job, worker):
    job.recipe = small_recipe(job.folder, shards=1)
    (job.folder / "hosts.txt").write_text(worker.address.replace(":", " port="))
    job.launch(heartbeat_timeout=600)
    job.trains_on(1)
    # Its rank cannot leave until the coordinator runs again.
    job.coordinator.send_signal(signal.SIGSTOP)
    worker.process.terminate()
    wait_until("the drain", lambda: "NOT_SERVING" in worker.call_plainly(CHECK).stdout)
    assert worker.health("coord.v1.Worker") == "NOT_SERVING"
    job.coordinator.send_signal(signal.SIGCONT)
    assert worker.process.wait(180) == 0


@pytest.mark.parametrize("proto", PROTOS, ids=lambda it: it.name)
def test_every_service_call_and_message_has_a_comment(proto):
    lines = [line.strip() for line in proto.read_text().splitlines()]
    for before, line in zip(["", *lines], lines, strict=False):
        if re.match(r"(service|rpc|message|enum) \w+ ?[({]", line):
            assert before.startswith("//"), line
