"""Unmodified PyTorch programs under `coord run`, against the real torchrun."""

import json
import os
import subprocess
import sys
from pathlib import Path

import programs
import pytest

SCRIPTS = Path(__file__).with_name("run_scripts")
# The peers' Python comes first, as in an activated virtual environment.
ENVIRONMENT = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
ENVIRONMENT |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}


@pytest.fixture
def hosts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with programs.Worker(tmp_path / "a") as first, programs.Worker(tmp_path / "b") as second:
        (tmp_path / "hosts.txt").write_text(first.hosts_line + second.hosts_line)
        yield ["--nodes", "hosts.txt"]


def launch(launcher, *words, environment=ENVIRONMENT):
    words = [*launcher, *map(str, words)]
    done = subprocess.run(
        words, env=environment, capture_output=True, text=True, timeout=600, check=False
    )
    assert done.returncode == 0, done.stderr
    return done


COORD = programs.command("coord", "run", "--output_dir=job")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


def test_ddp_over_two_workers_ends_as_under_torchrun(hosts):
    script = SCRIPTS / "ddp.py"
    on_loopback = ENVIRONMENT | {"GLOO_SOCKET_IFNAME": "lo"}
    flags = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    launch(TORCHRUN, *flags, script, "theirs", environment=on_loopback)
    launch(COORD, *hosts, "--env=OMP_NUM_THREADS=1", "--", "python", script, "ours")
    ours, theirs = (
        [json.loads(Path(f"{side}-{rank}.json").read_text()) for rank in range(2)]
        for side in ["ours", "theirs"]
    )
    assert ours == theirs
    assert ours[0]["weights"] == ours[1]["weights"]
    assert ours[0]["losses"] != ours[1]["losses"]


def test_the_trainer_fails_and_resumes_on_hosts_that_share_no_files(hosts):
    flags = ["--copy", SCRIPTS, "--checkpoint-dir=saved", "--max-restarts=1"]
    done = launch(COORD, *hosts, *flags, "trainer.py", "saved")
    account = done.stderr.split("warning: rank ")[1].split("restart 1")[0]
    assert account.startswith("1 on ") and "the planned failure" in account
    for rank in range(2):
        assert f"[rank {rank}] resumes from saved/checkpoint-2 with 2 ranks" in done.stdout
    state = json.loads(Path("job/checkpoint/checkpoint-4/trainer_state.json").read_text())
    assert [line["step"] for line in state["log_history"]] == [1, 2, 3, 4]
    assert all(Path(f"job/checkpoint/checkpoint-4/rng_state_{it}.pth").exists() for it in (0, 1))


def test_the_environment_is_torchruns_variable_by_variable(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plain = {name: ENVIRONMENT[name] for name in ["PATH", "CUDA_VISIBLE_DEVICES"]}
    plain |= {"HOME": str(tmp_path), "PWD": str(tmp_path), "LC_ALL": "C.UTF-8"}
    # Rank 0 hosts the store, as with us.
    plain |= {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    flags = ["--nnodes=2", "--nproc-per-node=2", "--max-restarts=3", "--rdzv-id=same"]
    script = [SCRIPTS / "environment.py", "--its-own", "${local_rank}"]

    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{programs.free_port()}"]
    words = [*TORCHRUN, *flags, *meeting, "--local-addr=127.0.0.1"]
    agents = [
        subprocess.Popen([*words, f"--rdzv-conf=is_host={is_host}", *script], env=plain)
        for is_host in [1, 0]
    ]
    try:
        assert [agent.wait(600) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.kill()
    theirs = [json.loads(Path(f"{rank}.json").read_text()) for rank in range(4)]

    for rank in range(4):
        Path(f"{rank}.json").unlink()
    with (
        programs.Worker(tmp_path / "a", slots=2, environment=plain) as first,
        programs.Worker(tmp_path / "b", slots=2, environment=plain) as second,
    ):
        Path("hosts.txt").write_text(first.hosts_line + second.hosts_line)
        launch(COORD, "--nodes=hosts.txt", *flags, *script, environment=plain)
    ours = [json.loads(Path(f"{rank}.json").read_text()) for rank in range(4)]

    for side in [ours, theirs]:
        assert len({int(rank["variables"].pop("MASTER_PORT")) for rank in side}) == 1
        assert len({rank["variables"].pop("TORCHELASTIC_ERROR_FILE") for rank in side}) == 4
    assert ours == theirs
