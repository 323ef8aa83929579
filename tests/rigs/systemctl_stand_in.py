#!/usr/bin/env python3
"""Stands in for systemctl on a test's hosts, where no systemd may run. It starts the installed
unit's command as the unit's user, with its settings, and waits to be told that it is ready."""

import os
import pwd
import select
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

scope, verb = sys.argv[1:3]
home = str(Path.home())
folder = Path("/etc/systemd/system" if scope == "--system" else f"{home}/.config/systemd/user")
pid_file = Path(f"/run/lock/{scope}.pid")
link = folder / "default.target.wants/coord-worker.service"


def running():
    try:
        return os.pidfd_open(int(pid_file.read_text()))
    except OSError:
        return None


def stop():
    if process := running():
        signal.pidfd_send_signal(process, signal.SIGTERM)
        select.select([process], [], [])
    pid_file.unlink(missing_ok=True)


def start():
    text = (folder / "coord-worker.service").read_text()

    def spell_out(word):
        return word.replace("%h", home).replace("%H", socket.gethostname())

    def values(key):
        return [it.split("=", 1)[1] for it in text.splitlines() if it.startswith(f"{key}=")]

    if not all(os.path.exists(spell_out(it)) for it in values("ConditionPathExists")):
        return True
    lines = ["PATH=/usr/local/bin:/usr/bin", *map(spell_out, values("Environment"))]
    for file in (Path(spell_out(it.lstrip("-"))) for it in values("EnvironmentFile")):
        lines += file.read_text().splitlines() if file.exists() else []
    env = dict(it.split("=", 1) for it in lines if not it.startswith("#"))
    account = {}
    for user in map(pwd.getpwnam, values("User")):
        account = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
        state = Path("/var/lib", *values("StateDirectory"))
        state.mkdir(exist_ok=True)
        os.chown(state, user.pw_uid, user.pw_gid)
    words = []
    for word in shlex.split(*values("ExecStart")):
        words += (
            env.get(word.strip("${}"), "").split() if word.startswith("$") else [spell_out(word)]
        )

    manager = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    env["NOTIFY_SOCKET"] = f"/run/lock/notify-{os.getpid()}"
    manager.bind(env["NOTIFY_SOCKET"])
    os.chmod(env["NOTIFY_SOCKET"], 0o777)
    quiet = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    worker = subprocess.Popen(words, env=env, start_new_session=True, **quiet, **account)
    pid_file.write_text(str(worker.pid))
    readable, _, _ = select.select([manager, os.pidfd_open(worker.pid)], [], [])
    return manager in readable and manager.recv(4096).startswith(b"READY=1")


match verb:
    case "is-active":
        sys.exit(0 if running() else 3)
    case "stop":
        stop()
    case "restart":
        stop()
        sys.exit(0 if start() else 1)
    case "enable":
        link.parent.mkdir(exist_ok=True)
        link.touch()
    case "disable":
        link.unlink(missing_ok=True)
    case _:
        assert verb in ["daemon-reload", "reset-failed"], verb
