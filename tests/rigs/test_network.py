"""Three hosts in network namespaces of their own, on a bridge in the coordinator's."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from live_job import wait_until

COORDINATOR = "10.77.0.1"
ADDRESSES = ["10.77.0.10", "10.77.0.11", "10.77.0.12"]
FILTER = """
nft add table inet faults
nft add chain inet faults in '{ type filter hook input priority 0; }'
"""


class Network:
    def __init__(self, namespace, job):
        self.switch = namespace("--net")
        self.switch.run(f"""
            ip link add name lan type bridge
            ip address add {COORDINATOR}/24 dev lan
            ip link set lan up
            ip link set lo up
            {FILTER}""")
        job.prefix = self.switch.enter
        self.hosts = [namespace("--net", within=self.switch) for _ in ADDRESSES]
        for index, (host, address) in enumerate(zip(self.hosts, ADDRESSES, strict=True)):
            self.switch.run(f"""
                ip link add name port{index} type veth peer name eth0 netns {host.pid}
                ip link set port{index} master lan up""")
            host.run(f"""
                ip address add {address}/24 dev eth0
                ip link set eth0 up
                ip link set lo up
                {FILTER}""")
            job.add_host(address, host.enter, stream_only=True)

    def drop(self, at, match):
        at.run(f"nft add rule inet faults in iifname != lo {match} counter drop")

    def dropped(self, at):
        return int(at.run("nft list chain inet faults in").split("packets ")[1].split()[0])

    def heal(self):
        for each in [self.switch, *self.hosts]:
            each.run("nft flush chain inet faults in")


@pytest.fixture
def network(namespace, job):
    return Network(namespace, job)


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_a_host_that_is_cut_off_is_left_behind_and_joins_again(job, network):
    job.launch(heartbeat_timeout=2)
    pids = job.trains_on(3)
    assert not any("coord-ring" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    network.drop(network.hosts[0], "")
    job.await_event("loss", ADDRESSES[0], "silent")
    assert job.trains_on(2) == pids[1:]
    network.heal()
    assert job.trains_on(3) == pids
    job.stop()
    assert not job.events("rewound")
    job.check_same_run()


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_ranks_train_on_while_the_coordinator_is_cut_off(job, network):
    job.launch(heartbeat_timeout=2)
    pids = job.trains_on(3, steps=100)
    network.drop(network.switch, "")
    job.await_event("waiting")
    cut_at = job.last_step()["step"]
    network.heal()
    job.wait_for("the next generation", lambda: len(job.events("join")) > 3)
    assert job.events("join")[3]["step"] > cut_at + 10
    assert job.trains_on(3) == pids
    job.stop()
    job.check_same_run()


@pytest.mark.parametrize("zero_stage", [0, 3])
def test_a_host_that_only_its_peers_cannot_reach_is_set_aside(job, network):
    job.launch(heartbeat_timeout=2)
    pids = job.trains_on(3)
    network.drop(network.hosts[1], f"ip saddr != {COORDINATOR}")
    job.await_event("set_aside", ADDRESSES[1], "cannot reach")
    assert set(job.trains_on(2, without=[pids[1]])) == {pids[0], pids[2]}
    job.stop()
    job.check_same_run()


def test_a_firewall_between_the_hosts_fails_the_launch_with_the_fix(job, network):
    network.drop(network.hosts[1], f"ip saddr != {COORDINATOR}")
    job.launch(heartbeat_timeout=2)
    assert job.coordinator.wait(120) == 1
    assert "Check that the hosts reach each other" in job.log.read_text()


def test_lost_packets_lose_no_rank(job, network):
    job.launch()
    pids = job.trains_on(3)
    for each in [network.switch, *network.hosts]:
        network.drop(each, "numgen random mod 100 lt 2")
    assert job.trains_on(3, steps=20) == pids
    job.wait_for("packets to be lost", lambda: sum(map(network.dropped, network.hosts)) > 20)
    network.heal()
    job.stop()
    assert not job.events("loss")
    job.check_same_run()


def test_strangers_at_a_ring_port_are_turned_away(job, network):
    """The port is open only while a generation forms, so rank 0 is kept from reaching it."""
    victim = network.hosts[1]
    network.drop(victim, f"ip saddr {ADDRESSES[0]}")
    job.launch(heartbeat_timeout=120)
    # Before there are ranks, the launch's check of the addresses has a port open.
    job.wait_for("the ranks", job.pids)

    def ring_ports():
        listening = [line.split()[3] for line in victim.run("ss -Hltn").splitlines()]
        return [it.split(":")[1] for it in listening if it != job.hosts[1].name]

    wait_until("the ring's port", ring_ports)
    words = [*network.switch.enter, sys.executable, __file__, ADDRESSES[1], ring_ports()[0]]
    subprocess.run(words, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    network.heal()
    job.trains_on(3)
    job.stop()
    assert "turned away a caller" in job.log.read_text()
    assert len(job.events("join")) == 3
    job.check_same_run()


def call_without_the_secret(address, port):
    for message in [b"\0" * 32, b"GET / HTTP/1.1\r\n" * 9, b"\xff" * 10_000_000]:
        with socket.create_connection((address, port), timeout=60) as caller:
            assert len(caller.recv(16, socket.MSG_WAITALL)) == 16
            try:
                caller.sendall(message)
                assert caller.recv(1) == b""
            except ConnectionError:
                pass


if __name__ == "__main__":
    call_without_the_secret(*sys.argv[1:])
