"""Hosts with several networks, of which only one joins them.

Each has a docker bridge with the same address, a bridge of its own, a management network on which
it hears only the switch, and a data network. Whatever else it sends goes to the switch.
"""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import programs
import pytest
from live_job import Host

STRAYS = "nft list chain inet strays seen"


class Site:
    def __init__(self, namespace, job):
        self.namespace, self.job, self.spaces = namespace, job, []
        self.switch = namespace("--net")
        self.switch.run("""
            ip link add name mgmt up type bridge
            ip link add name data up type bridge
            ip address add 10.1.0.1/24 dev mgmt
            ip link set lo up
            nft add table inet strays
            nft add chain inet strays seen '{ type filter hook prerouting priority 0; }'
            nft add rule inet strays seen meta l4proto tcp ip daddr != 10.0.0.0/8 counter""")
        job.prefix = self.switch.enter

    def add_host(self, name=None, variables=(), **flags):
        number, space = len(self.spaces) + 10, self.namespace("--net", within=self.switch)
        for network, card in [("mgmt", "eno1"), ("data", "eno2")]:
            self.switch.run(f"""
                ip link add name {network}{number} type veth peer name {card} netns {space.pid}
                ip link set {network}{number} master {network} up""")
        space.run(f"""
            ip link add name docker0 up type bridge
            ip link add name br0 up type bridge
            ip address add 172.17.0.1/16 dev docker0
            ip address add 172.{number + 8}.0.1/16 dev br0
            ip address add 10.1.0.{number}/24 dev eno1
            ip address add 10.2.0.{number}/24 dev eno2
            for card in lo eno1 eno2; do ip link set $card up; done
            ip route add default via 10.1.0.1
            nft add table inet faults
            nft add chain inet faults in '{{ type filter hook input priority 0; }}'
            nft add rule inet faults in iifname eno1 ip saddr != 10.1.0.1 drop""")
        prefix = [*space.enter, "env", *variables]
        host = Host(self.job.folder / f"host-{number}", self.job.keys, "0.0.0.0", prefix, **flags)
        host.address = name or f"10.1.0.{number}"
        self.spaces.append(space)
        self.job.list_host(host)
        return space

    def strays(self):
        return int(self.switch.run(STRAYS).split("packets ")[1].split()[0])

    def doctor(self, **flags):
        where = {"nodes": self.job.folder / "hosts.txt", "keys": self.job.keys}
        words = [*self.job.prefix, *programs.command("coord", "doctor", "--json", **where, **flags)]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        return done.returncode, json.loads(done.stdout)


@pytest.fixture
def site(namespace, job):
    return Site(namespace, job)


def test_ranks_meet_on_the_network_that_works_and_so_does_a_late_host(job, site):
    for _ in range(2):
        site.add_host()
    job.launch()
    job.trains_on(2)
    site.add_host()
    job.trains_on(3)
    job.stop()
    assert not job.events("loss")
    assert site.strays() == 0


def test_a_worker_that_stalls_during_the_check_does_not_cut_it_short(job, site):
    for _ in range(2):
        site.add_host()
    worker = job.hosts[0].process

    def ports():
        sockets = Path(f"/proc/{worker.pid}/net/tcp").read_text().splitlines()
        return sum(line.split()[3] == "0A" for line in sockets)

    job.launch()
    job.wait_for("the check", lambda: ports() > 1 or "its ranks use" in job.log.read_text())
    worker.send_signal(signal.SIGSTOP)
    time.sleep(3)
    worker.send_signal(signal.SIGCONT)
    job.trains_on(2)
    job.stop()
    assert "its ranks use 10.2.0.11, not 10.1.0.11" in job.log.read_text()


def test_a_name_that_leads_to_loopback_does_no_harm(job, site):
    job.prefix = site.add_host("localhost").enter
    site.add_host("10.2.0.11")
    job.launch()
    job.trains_on(2)
    job.stop()
    assert site.strays() == 0


def test_a_host_that_could_not_reach_ranks_on_loopback_is_kept_out(job, site):
    job.prefix = site.add_host("127.0.1.1").enter
    job.launch()
    pids = job.trains_on(1)
    site.add_host("10.2.0.11")
    job.wait_for("the reason", lambda: "with both hosts listed" in job.log.read_text())
    assert job.trains_on(1) == pids
    job.stop()


def rank_variables(worker):
    """Those of the worker's rank, once it has one."""
    for pid in Path(f"/proc/{worker}/task/{worker}/children").read_text().split():
        try:
            if b"__rank" in Path(f"/proc/{pid}/cmdline").read_bytes():
                return Path(f"/proc/{pid}/environ").read_text().split("\0")[:-1]
        except OSError:
            pass
    return []


def test_nccl_is_given_the_interface_that_works_unless_the_user_chose_one(job, site):
    libraries = programs.emulator_libraries()
    # A compiler that lasts as long as its rank, so that the ranks stay and spend no time.
    (job.folder / "c++").write_text("#!/bin/sh\nwhile echo; do sleep 0.1; done\n")
    (job.folder / "c++").chmod(0o755)
    path = f"PATH={job.folder}:{os.environ['PATH']}"
    (job.folder / "nccl.conf").write_text("NCCL_SOCKET_IFNAME=eno\n")
    on_file = f"NCCL_CONF_FILE={job.folder}/nccl.conf"
    for card, own in enumerate([[], [on_file], [on_file, "NCCL_SOCKET_IFNAME=ib"]]):
        gpu = f"COORD_EMULATOR_GPUS=GPU-0{card}c0ffee-0123-4567-89ab-cdef01234500:80"
        emulator = [f"LD_LIBRARY_PATH={libraries}", f"COORD_EMULATOR_DIR={job.folder}", gpu]
        site.add_host(variables=[*emulator, path, *own], cpu_slots=None)
    job.launch()
    chosen = []
    for host in job.hosts:
        job.wait_for("a rank", lambda host=host: rank_variables(host.process.pid))
        chosen += [it for it in rank_variables(host.process.pid) if "NCCL_SOCKET" in it]
    assert chosen == ["NCCL_SOCKET_IFNAME==eno2", "NCCL_SOCKET_IFNAME=ib"]
    assert "NCCL_SOCKET_IFNAME=ib names none of its interfaces" in job.log.read_text()


def test_the_doctor_tells_who_reaches_whom_and_how_fast(job, site):
    spaces = [site.add_host() for _ in range(4)]
    names = [host.name for host in job.hosts]
    spaces[0].run("tc qdisc add dev eno2 root tbf rate 100mbit burst 32kb latency 50ms")
    spaces[2].run("nft add rule inet faults in iifname eno2 drop")
    spaces[3].run("nft add rule inet faults in drop")
    code, report = site.doctor(timeout=40, all_reduce_time=1)
    problems = {
        (it["check"], host)
        for it in report["verdicts"]
        for host in it["hosts"]
        if it["level"] == "problem"
    }
    assert code == 1
    assert problems == {("host_not_reached", names[2]), ("host_away", names[3])}
    first, second = report["hosts"][:2]
    assert second["route"] == {"address": "10.2.0.11", "interface": "eno2"}
    paths = {it["to"]: it["interface"] for it in first["paths"]}
    assert paths == {names[1]: "eno2", names[2]: None}
    assert report["all_reduce"]["hosts"] == names[:2]
    # A loaded machine can only be slower than the link, whose burst is half the smallest size.
    assert 0 < report["all_reduce"]["link_bytes_per_second"] * 8 < 2.1 * 100e6
    assert site.strays() == 0


def test_a_users_program_is_told_the_address_and_interface_that_work(job, site):
    site.add_host()
    site.add_host(variables=["GLOO_SOCKET_IFNAME=own"])
    where = {"nodes": job.folder / "hosts.txt", "keys": job.keys, "output_dir": job.output_dir}
    rank = ["sh", "-c", "echo $MASTER_ADDR $GLOO_SOCKET_IFNAME"]
    output = programs.run([*job.prefix, *programs.command("coord", "run", **where), *rank])
    assert sorted(output.splitlines()) == ["[rank 0] 10.2.0.10 eno2", "[rank 1] 10.2.0.10 own"]
