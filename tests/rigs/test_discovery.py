"""The commands of the Kubernetes manifests, with a real DNS server in the cluster's role."""

import os
import signal

import programs
import pytest
import yaml
from live_job import wait_until
from site_rig import PATH, children, needs_root

pytestmark = needs_root

DOMAIN = "default.svc.cluster.local"


def command_of(manifest, **paths):
    *_, workload = yaml.safe_load_all((programs.ROOT / "deploy/kubernetes" / manifest).read_text())
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    return container["command"] + container.get("args", []) + programs.command("", **paths)[1:]


class Service:
    """Has an address for each ready pod, and is unknown while there is none."""

    def __init__(self, head):
        self.records = head.folder / "records"
        self.records.touch()
        head.path("/etc/resolv.conf").write_text(f"nameserver 127.0.0.1\nsearch {DOMAIN}\n")
        options = ["--no-daemon", "--conf-file=", "--no-resolv", "--no-hosts", "--local=/#/"]
        self.server = head.start("dnsmasq", *options, f"--addn-hosts={self.records}")
        wait_until("dnsmasq", lambda: head.listens_on(53))

    def publish(self, pods):
        self.records.write_text("".join(f"{it.address} coord-worker.{DOMAIN}\n" for it in pods))
        os.kill(*children(self.server.pid), signal.SIGHUP)


@pytest.fixture
def service(site, job):
    site.environment = {"PATH": f"{programs.BIN_DIR}:{PATH}"}
    for pod in site.hosts:
        places = {"keys": job.keys / "worker", "state_dir": pod.folder / "state"}
        pod.start(*command_of("workers.yaml", cpu_slots=1, **places))
    wait_until("the pods", lambda: all(pod.listens_on(7071) for pod in site.hosts))
    return Service(site.head)


def test_a_job_waits_for_its_pods_follows_them_and_saves_when_evicted(site, job, service):
    one, two = site.hosts
    places = {"keys": job.keys / "coordinator", "output_dir": job.output_dir}
    words = command_of("job.yaml", **places, **job.recipe)
    job.log = site.head.folder / "log"
    job.coordinator = site.head.start(
        *(it for it in words if not it.startswith(("--arch", "--input_file=/job")))
    )
    job.wait_for("the first look-up", lambda: "coord-worker is not known" in job.log.read_text())
    service.publish([one])
    job.wait_for("the first pod", lambda: "has 1 of 2 addresses" in job.log.read_text())
    service.publish([one, two])
    pids = job.trains_on(2)
    assert job.metrics()[0]["world_size"] == 2

    service.publish([two])
    assert job.trains_on(1) == pids[1:]
    service.publish([one, two])
    job.trains_on(2)

    os.kill(*children(job.coordinator.pid), signal.SIGTERM)
    assert job.coordinator.wait(180) == 143
    assert (job.output_dir / f"checkpoint-{job.last_step()['step']}").is_dir()
    job.check_same_run()
