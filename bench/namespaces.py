"""Linux namespaces that stand in for hosts. They need no root."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Self


class Namespace:
    """Lives as long as the process that holds it, so nothing is left on the machine."""

    def __init__(self, kinds: Sequence[str], within: Self | None = None) -> None:
        user = within.enter if within else ["unshare", "--map-root-user"]
        words = [*user, "unshare", *kinds, "sh", "-c", "echo ready; exec cat"]
        self.holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self.holder.stdout or self.holder.stdout.readline() != b"ready\n":
            raise PermissionError("this machine allows no user namespaces")
        self.pid = self.holder.pid
        self.enter: list[str] = [
            *["nsenter", f"--target={self.pid}", "--user", "--preserve-credentials"],
            *kinds,
        ]

    def run(self, script: str) -> str:
        words = [*self.enter, "sh", "-ec", f"PATH=$PATH:/usr/sbin:/sbin\n{script}"]
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout

    def close(self) -> None:
        self.holder.communicate()


@dataclass(frozen=True)
class Site:
    """Where a rank runs. `enter` is a command to run it under."""

    address: str = "127.0.0.1"
    interface: str = "lo"
    enter: Sequence[str] = ()


ONE_HOST = [Site(), Site()]


@dataclass(frozen=True)
class TwoHosts:
    namespaces: Sequence[Namespace]
    sites: Sequence[Site]

    def limit(self, bytes_per_second: float) -> None:
        """In each direction, headers included."""
        shape = f"tbf rate {8 * bytes_per_second:.0f}bit burst 256kb latency 50ms"
        for namespace in self.namespaces:
            namespace.run(f"tc qdisc replace dev eth0 root {shape}")


@contextmanager
def two_hosts() -> Iterator[TwoHosts]:
    """Two network namespaces, with a virtual cable between them."""
    kinds = ["--net", "--uts"]
    with closing(Namespace(kinds)) as first, closing(Namespace(kinds, first)) as second:
        first.run(f"ip link add name eth0 type veth peer name eth0 netns {second.pid}")
        sites = [Site("10.77.0.1", "eth0", first.enter), Site("10.77.0.2", "eth0", second.enter)]
        for index, (namespace, site) in enumerate(zip([first, second], sites, strict=True)):
            namespace.run(f"""
                hostname host{index}
                ip address add {site.address}/24 dev eth0
                ip link set eth0 up
                ip link set lo up""")
        yield TwoHosts([first, second], sites)
