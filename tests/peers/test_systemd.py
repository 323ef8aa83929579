"""The units under systemd-analyze, and the worker's notifications. No systemd is started."""

import os
import re
import socket
import subprocess

import programs
import pytest

SYSTEM_UNIT = programs.ROOT / "deploy/coord-worker.service"
USER_UNIT = programs.ROOT / "deploy/user/coord-worker.service"


def analyze(*words, **environment):
    words = ["systemd-analyze", *map(str, words)]
    env = os.environ | environment
    return subprocess.run(words, capture_output=True, text=True, check=False, env=env)


@pytest.mark.parametrize(("unit", "scope"), [(SYSTEM_UNIT, "--system"), (USER_UNIT, "--user")])
def test_the_unit_verifies_and_a_misspelt_one_does_not(tmp_path, unit, scope):
    def verify(text):
        copy = tmp_path / unit.name
        copy.write_text(text)
        flags = [scope, "--recursive-errors=no", "--man=no"]
        return analyze("verify", *flags, copy, XDG_RUNTIME_DIR=str(tmp_path))

    # The program must exist, and the tests install nothing.
    built = f"ExecStart={programs.BIN_DIR}/coord-worker"
    text = unit.read_text().replace("ExecStart=coord-worker", built)
    done = verify(text)
    assert (done.returncode, done.stderr) == (0, "")
    assert verify(text.replace("WatchdogSec", "WatchDogSec")).returncode != 0


def test_the_unit_is_hardened_and_leaves_the_devices_open():
    done = analyze("security", "--offline=true", "--threshold=30", SYSTEM_UNIT, LC_ALL="C")
    assert done.returncode == 0, done.stdout
    assert float(re.search(r"Overall exposure level .*: ([\d.]+)", done.stdout)[1]) <= 3.0
    for needed in ["has access to hardware devices", "has no device ACL", "netlink sockets"]:
        assert re.search(f"^[-✗] .*{needed}", done.stdout, re.MULTILINE), needed


def test_the_worker_says_when_it_is_ready_alive_and_stopping(tmp_path):
    programs.run(programs.command("coord", "keys", tmp_path / "keys"))
    words = programs.command(
        "coord-worker", listen="127.0.0.1:0", state_dir=tmp_path / "state", keys=tmp_path / "keys"
    )
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(120)
        told = {"NOTIFY_SOCKET": manager.getsockname(), "WATCHDOG_USEC": "200000"}
        worker = subprocess.Popen(words, env=os.environ | told, stdout=subprocess.DEVNULL)
        try:
            ready, status = manager.recv(4096).decode().splitlines()
            assert ready == "READY=1"
            socket.create_connection(("127.0.0.1", int(status.split(":")[-1]))).close()
            assert [manager.recv(4096) for _ in range(3)] == [b"WATCHDOG=1\n"] * 3
            worker.terminate()
            while (message := manager.recv(4096)) == b"WATCHDOG=1\n":
                pass
            assert message.startswith(b"STOPPING=1\n")
            assert worker.wait(120) == 0
        finally:
            worker.kill()
            worker.wait()
