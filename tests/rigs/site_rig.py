"""Hosts for real servers: each has a network, a name and system folders of its own.

sshd and Slurm switch users, which a user namespace with one user cannot allow, so these need root.
Everything runs in one process namespace, which ends with the test.
"""

import os
import subprocess
from pathlib import Path

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="sshd and Slurm need root")

PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
KINDS = ["--net", "--mount", "--uts"]
HOLD = ["sh", "-c", "echo ready; exec cat"]
PRIVATE_FOLDERS = """
mount -t tmpfs tmpfs "$1"
for folder in /etc /usr/local /var; do
    mkdir -p "$1$folder/upper" "$1$folder/work"
    mount -t overlay overlay -o "lowerdir=$folder,upperdir=$1$folder/upper,workdir=$1$folder/work" "$folder"
done
mount -t tmpfs tmpfs /run
rm -f /etc/hosts /etc/resolv.conf
printf '127.0.0.1 localhost\\n10.78.0.1 head\\n10.78.0.2 one\\n10.78.0.3 two\\n' > /etc/hosts
echo 'nameserver 127.0.0.1' > /etc/resolv.conf
hostname "$2"
ip link set lo up
"""


def hold(words):
    holder = subprocess.Popen([*words, *HOLD], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout.readline() == b"ready\n"
    return holder


def children(pid):
    return [int(it) for it in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


class Machine:
    def __init__(self, site, name, address):
        self.site, self.name, self.address = site, name, address
        self.folder = site.folder / name
        (self.folder / "layers").mkdir(parents=True)
        site.processes.append(hold([*site.enter, "unshare", *KINDS]))
        (self.pid,) = children(site.processes[-1].pid)
        self.enter = ["nsenter", f"--target={self.pid}", "--pid", *KINDS]
        self.run(PRIVATE_FOLDERS, self.folder / "layers", name)

    def call(self, *words, **environment):
        words = [*self.enter, *map(str, words)]
        env = os.environ | {"PATH": PATH} | self.site.environment | environment
        return subprocess.run(words, capture_output=True, text=True, check=False, env=env)

    def run(self, script, *arguments):
        done = self.call("sh", "-ec", script, "sh", *arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def start(self, *words, **environment):
        """Its output goes to a log in the machine's folder."""
        env = os.environ | {"PATH": PATH} | self.site.environment | environment
        with (self.folder / "log").open("ab") as log:
            words = [*self.enter, *map(str, words)]
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=env
            )
        self.site.processes.append(process)
        return process

    def path(self, path):
        """One of its files, as this process can open it."""
        return Path(f"/proc/{self.pid}/root{path}")

    def listens_on(self, port):
        return f":{port} " in self.run("ss -Hlnut")

    def commands(self):
        """The command line of each of its processes, by the id that it has outside the site."""
        found, ours = {}, os.readlink(f"/proc/{self.pid}/ns/uts")
        for process in Path("/proc").glob("[0-9]*"):
            try:
                if os.readlink(process / "ns/uts") == ours:
                    found[int(process.name)] = (process / "cmdline").read_text().split("\0")
            except OSError:
                continue
        return found

    def pids(self, word):
        return [pid for pid, words in self.commands().items() if words[1:2] == [word]]


class Site:
    """`head` and the `hosts` one and two, on a bridge. For a `with` block."""

    def __init__(self, folder):
        self.folder, self.processes, self.environment = folder, [], {}
        # The shell stays as the first process, and reaps the orphans.
        first = ["sh", "-c", '"$@"; exit', "sh"]
        self.holder = hold(["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *first])
        self.enter = ["nsenter", f"--target={children(self.holder.pid)[0]}", "--pid", "--mount"]
        self.head = Machine(self, "head", "10.78.0.1")
        self.hosts = [Machine(self, "one", "10.78.0.2"), Machine(self, "two", "10.78.0.3")]
        self.head.run("""
            ip link add name lan type bridge
            ip address add 10.78.0.1/24 dev lan
            ip link set lan up""")
        for host in self.hosts:
            inner_pid = (
                Path(f"/proc/{host.pid}/status").read_text().split("NSpid:")[1].split("\n")[0]
            )
            self.head.run(f"""
                ip link add name {host.name} type veth peer name eth0 netns {inner_pid.split()[-1]}
                ip link set {host.name} master lan up""")
            host.run(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.holder.stdin.close()
        for process in [*self.processes, self.holder]:
            process.wait()
