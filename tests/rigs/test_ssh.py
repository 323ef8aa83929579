"""`coord launch --ssh` and `coord deploy`, through a real ssh and sshd."""

import os
import shlex
import signal
from pathlib import Path

import programs
import pytest
from live_job import wait_until
from site_rig import children, needs_root

pytestmark = needs_root

# The hosts share it, under a name that no script may take for code or for words.
HOME = "/var/it's $(a) home"
HOST_SETUP = """
# The hosts see each other's processes, so their system users must differ.
echo "SYS_UID_MAX $4" >> /etc/login.defs
mkdir -m 1777 /run/lock
mkdir /run/sshd "$1"
mount --bind "$3" "$1"
useradd --home-dir "$1" --shell /bin/bash --password '*' trainer
chown trainer "$1"
echo 'printf "a login script that talks"' > "$1/.bashrc"
sed -i 's|^root:[^:]*|root:*|' /etc/shadow
sed -i '/^root:/s|:/root:|:/var:|' /etc/passwd
install "$2" /usr/local/bin/systemctl
ln -s /bin/true /usr/local/bin/loginctl
ln -s /bin/true /usr/local/bin/journalctl
"""
SSHD = """
HostKey {0}/host_key
AuthorizedKeysFile /etc/ssh/trainers
PidFile none
StrictModes no
UsePAM no
PermitUserRC no
SetEnv PATH=/usr/local/bin:/usr/bin:/bin
"""
SSH = """
IdentityFile {0}/user_key
IdentityAgent none
UserKnownHostsFile {0}/known_hosts
"""


@pytest.fixture(autouse=True)
def sshd(site, job):
    folder = site.folder
    for name in ["host_key", "user_key"]:
        programs.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", str(folder / name)])
    (folder / "known_hosts").write_text(f"one,two {(folder / 'host_key.pub').read_text()}")
    (folder / "sshd_config").write_text(SSHD.format(folder))
    (folder / "ssh_config").write_text(SSH.format(folder))
    (folder / "home").mkdir()
    for last_uid, host in zip([800, 900], site.hosts, strict=True):
        host.run(
            HOST_SETUP,
            HOME,
            Path(__file__).with_name("systemctl_stand_in.py"),
            folder / "home",
            last_uid,
        )
        host.path("/etc/ssh/trainers").write_text((folder / "user_key.pub").read_text())
        host.start("/usr/sbin/sshd", "-D", "-e", "-f", folder / "sshd_config")
    wait_until("sshd", lambda: all(host.listens_on(22) for host in site.hosts))
    list_hosts(job, "one\ntwo port=7071\n")
    job.prefix = [*site.head.enter, "env", f"COORD_SSH={ssh_as(site, 'trainer')}"]


def ssh_as(site, user):
    return shlex.join(["ssh", "-F", str(site.folder / "ssh_config"), "-l", user])


def list_hosts(job, text):
    (job.folder / "hosts.txt").write_text(text)


def guests(site):
    return [
        pid for host in site.hosts for word in ["__worker", "__rank"] for pid in host.pids(word)
    ]


def kill_coordinator(job):
    os.kill(*children(job.coordinator.pid), signal.SIGKILL)
    job.coordinator.wait()


def stop(job):
    programs.run(programs.command("coord", "stop", job.output_dir))
    assert job.coordinator.wait(180) == 0, job.log.read_text()


def test_workers_last_for_one_job_and_follow_its_hosts_file(site, job):
    one, two = site.hosts
    list_hosts(job, "one slots=2\n")
    cache = shlex.quote(f"{HOME}/.cache/coord/ssh")
    earlier = f"""mkdir -p {cache}/in-use {cache}/workers/killed/block-cache && cd {cache}
        touch -d '8 days ago' workers/killed/block-cache && echo old5 > in-use/elsewhere
        for age in 1 2 3 4 5; do
            mkdir -p programs/old$age && touch -d "$age days ago" programs/old$age
        done"""
    assert one.call("runuser", "-u", "trainer", "--", "sh", "-ec", earlier).returncode == 0
    job.launch(ssh=True, device="cpu")
    job.trains_on(2)
    assert one.run(f"ls {cache}/programs").split()[1:] == ["old1", "old2", "old5"]
    assert one.run(f"ls {cache}/workers/killed") == ""
    list_hosts(job, "one slots=2\ntwo port=7071\n")
    pids = job.trains_on(3)

    secret = (job.keys / "worker/worker.key").read_text().splitlines()[1]
    for machine in [site.head, one]:
        assert secret not in str(machine.commands())
    assert one.call("grep", "-rlF", "-e", secret, HOME).returncode == 1

    os.kill(*two.pids("__worker"), signal.SIGKILL)
    job.trains_on(3, without=pids[2:])
    list_hosts(job, "two port=7071\n")
    job.trains_on(1)
    wait_until("the unlisted worker's end", lambda: not one.pids("__worker"))
    stop(job)
    assert not guests(site)
    assert one.run(f"find {cache} -name '*.block1'") == ""
    job.check_same_run()


def test_the_doctor_starts_workers_for_as_long_as_it_looks(site, job):
    flags = {"nodes": job.folder / "hosts.txt", "keys": job.keys, "timeout": 120}
    table = programs.run([*job.prefix, *programs.command("coord", "doctor", "--ssh", **flags)])
    assert sum(line.split()[:1] == ["reaches"] for line in table.splitlines()) == 2, table
    wait_until("the workers' end", lambda: not guests(site))


def test_orphans_are_taken_over_and_end_after_their_lease(site, job):
    job.launch(ssh=True, device="cpu", orphan_timeout=600)
    pids = job.trains_on(2)
    kill_coordinator(job)
    job.launch()
    job.wait_for("the take-over", lambda: len(job.events("join")) > 2)
    assert job.trains_on(2) == pids
    stop(job)
    wait_until("the first workers' end", lambda: not guests(site))

    job.launch(orphan_timeout=1)
    job.trains_on(2, without=pids)
    kill_coordinator(job)
    killed_at = job.last_step()["step"]
    wait_until("the lease's end", lambda: not guests(site))
    wait_until("ssh's end", lambda: "ssh" not in [it[0] for it in site.head.commands().values()])
    job.launch()
    job.wait_for("more steps", lambda: job.last_step()["step"] > killed_at)
    job.trains_on(2)
    stop(job)
    assert not job.events("rewound")
    job.check_same_run()


def test_a_login_that_fails_is_refused_with_the_fix(site, job):
    job.prefix = [*site.head.enter, "env", f"COORD_SSH={ssh_as(site, 'stranger')}"]
    job.launch(ssh=True)
    assert job.coordinator.wait(180) == 2
    for phrase in ["one: ssh did not", "two:7071: ssh did not", "denied", "`ssh one true`"]:
        assert phrase in job.log.read_text()


def deploy(site, job, *switches, login="root", status=0, **flags):
    """What it says of each host, or its complaint."""
    flags = {"nodes": job.folder / "hosts.txt", "keys": job.keys, "cpu_slots": 1} | flags
    words = programs.command("coord", "deploy", *switches, **flags)
    done = site.head.call(*words, COORD_SSH=ssh_as(site, login))
    assert done.returncode == status, done.stdout + done.stderr
    if not status and "--undo" not in switches:
        assert "all-reduce between" in done.stdout, done.stdout
    outcomes = sorted(done.stdout.splitlines()[:2])
    return done.stderr if status else [line.split(": ", 1)[1] for line in outcomes]


def services(site):
    return [pid for host in site.hosts for pid in host.pids("--listen")]


def test_deploy_installs_repeats_upgrades_and_undoes(site, job):
    one, two = site.hosts
    for host in site.hosts:
        host.run("echo 'trainer ALL=(ALL) NOPASSWD: ALL' > /etc/sudoers.d/trainer")
    two.run("useradd --system --user-group coord")
    unit = one.path("/etc/systemd/system/coord-worker.service")
    unit.write_text("an administrator's own")
    complaint = deploy(site, job, login="trainer", status=1)
    assert "one: /etc/systemd/system/coord-worker.service was not put there" in complaint
    assert "1 of 2 hosts failed" in complaint
    assert unit.read_text() == "an administrator's own"
    unit.unlink()
    assert deploy(site, job, login="trainer") == ["installed", "unchanged"]
    first = services(site)
    assert [Path(f"/proc/{pid}").stat().st_uid > 0 for pid in first] == [True, True]
    key = one.path("/etc/coord/worker/worker.key")
    assert key.stat().st_mode & 0o777 == 0o640

    broken = job.folder / "for another processor"
    broken.write_bytes(b"\x7fELF" + bytes(60))
    assert "does not run" in deploy(site, job, worker=broken, status=1)
    assert services(site) == first

    newer = job.folder / "newer"
    newer.write_bytes((programs.BIN_DIR / "coord-worker").read_bytes() + b"newer")
    programs.run(programs.command("coord", "keys", job.keys, "--renew"))
    two.path("/etc/coord/worker.env").write_text("COORD_FLAGS=--cpu_slots 2\n")
    assert deploy(site, job, worker=newer) == ["updated"] * 2
    assert all(Path(f"/proc/{pid}/exe").read_bytes().endswith(b"newer") for pid in services(site))
    job.launch()
    job.trains_on(3)
    stop(job)

    assert deploy(site, job, "--undo") == ["removed"] * 2
    assert not services(site)
    assert one.run("find /etc /usr/local /var/lib -name 'coord*'; getent passwd coord || :") == ""
    assert two.run("ls /etc/coord; id -un coord") == "worker.env\ncoord\n"
    assert deploy(site, job, "--undo") == ["nothing to undo"] * 2


def test_deploy_without_root_installs_a_users_service(site, job):
    assert "add --user" in deploy(site, job, login="trainer", status=1)
    assert deploy(site, job, "--user", login="trainer") == ["installed"] * 2
    job.launch(orphan_timeout=600)
    job.trains_on(2)
    kill_coordinator(job)

    # Its orphan saves when it is stopped, and the undo must keep that.
    one, two = site.hosts
    list_hosts(job, "one\n")
    (outcome,) = deploy(site, job, "--user", "--undo", login="trainer")
    assert "but for a checkpoint" in outcome
    one.run("runuser -u trainer -- systemctl --user restart coord-worker")
    assert services(site) == two.pids("--listen") != []

    list_hosts(job, "two port=7071\n")
    deploy(site, job, "--user", "--undo", login="trainer")
    home = site.folder / "home"
    left = {it for it in home.rglob("*") if it.is_file()} - {home / ".bashrc"}
    assert all(it.is_relative_to(home / ".local/state/coord") for it in left)
    assert "model.safetensors" in {it.name for it in left}


def test_a_users_program_is_copied_and_run_as_the_user_who_logs_in(site, job):
    code = job.folder / "code"
    code.mkdir()
    (code / "go.sh").write_text("echo $RANK of $WORLD_SIZE as $(id -un)")
    where = {"nodes": job.folder / "hosts.txt", "keys": job.keys, "output_dir": job.output_dir}
    words = programs.command("coord", "run", ssh=True, device="cpu", copy=code, **where)
    output = programs.run([*job.prefix, *words, "sh", "go.sh"])
    assert sorted(output.splitlines()) == [f"[rank {it}] {it} of 2 as trainer" for it in (0, 1)]
    wait_until("the workers' end", lambda: not guests(site))
