"""Unmodified PyTorch programs under `coord run`, against the real torchrun."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import programs
import pytest
import safetensors.torch
import torch
from live_job import wait_until
from torch.distributed.argparse_util import check_env, env
from torch.distributed.run import get_args_parser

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


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGUSR1"])
def test_a_signal_ends_a_run_with_torchruns_status(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, name: str
) -> None:
    monkeypatch.chdir(tmp_path)
    flags = ["--standalone", "--local-addr=127.0.0.1", "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1"]
    # A signal that reaches torchrun while it is starting a rank never reaches that rank. So rank 0
    # is up only once the launcher has reaped rank 1, which shows that it is watching them.
    rank = f"""
        [ $RANK = 0 ] || {{ echo $$ > other; exit 0; }}
        trap 'touch told; exit 0' {name[3:]}
        until [ -s other ] && [ ! -e /proc/$(cat other) ]; do sleep 0.05; done
        touch up
        while :; do sleep 0.05; done
    """
    statuses = []
    for launcher in [TORCHRUN, COORD]:
        words = [*launcher, *flags, "--nproc-per-node=2", "--no-python", "sh", "-c", rank]
        with subprocess.Popen(words, env=ENVIRONMENT) as process:
            try:
                wait_until("the rank", Path("up").exists)
            finally:
                process.send_signal(signal.Signals[name])
            statuses.append(process.wait(600))
        for file in ["other", "up", "told"]:
            Path(file).unlink()
    assert statuses[0] == statuses[1] != 0


def test_torchruns_variables_give_the_same_ranks_and_lines(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.chdir(tmp_path)
    variables = {
        "PET_STANDALONE": "1",
        "PET_LOCAL_ADDR": "127.0.0.1",
        "PET_NPROC_PER_NODE": "3",
        "PET_MAX_RESTARTS": "5",
        "PET_ROLE": "trainer",
        "PET_NO_PYTHON": "1",
        "PET_TEE": "3",
        "PET_LOCAL_RANKS_FILTER": "0,2",
        "PET_LOG_LINE_PREFIX_TEMPLATE": "${hostname} ${role_name} $rank/${local_rank} ${other}: ",
        "PET_VIRTUAL_LOCAL_RANK": "1",
    }
    rank = ["sh", "-c", "echo $RANK $LOCAL_RANK $WORLD_SIZE $TORCHELASTIC_MAX_RESTARTS"]
    # torchrun deals these out without asking a driver.
    cards = {"CUDA_VISIBLE_DEVICES": "0,1,2"}
    theirs = launch(
        TORCHRUN, "--max-restarts=2", *rank, environment=ENVIRONMENT | variables | cards
    )
    ours = launch(COORD, "--max-restarts=2", *rank, environment=ENVIRONMENT | variables)
    assert sorted(ours.stdout.splitlines()) == sorted(theirs.stdout.splitlines())
    assert len(ours.stdout.splitlines()) == 2


def test_every_flag_and_variable_of_torchruns_is_known(tmp_path: Path) -> None:
    def complaint(*flags: str, **variables: str) -> str:
        words = [*COORD, *flags, "--nodes=missing", "--", "true"]
        done = subprocess.run(
            words, env=ENVIRONMENT | variables, cwd=tmp_path, capture_output=True, check=False
        )
        assert done.returncode == 2
        return done.stderr.decode(errors="replace")

    assert "unexpected argument" in complaint("--no-such-flag")
    for action in get_args_parser()._actions:
        for flag in set(action.option_strings) - {"-h", "--help"}:
            value = [] if action.nargs == 0 else ["1"]
            assert "unexpected argument" not in complaint(flag, *value)
        # No flag but a path takes what is not UTF-8, so this shows that the variable is read.
        if isinstance(action, env | check_env) and action.dest != "log_dir":
            variable = f"PET_{action.dest.upper()}"
            assert f"{variable}=" in complaint(**{variable: os.fsdecode(b"\xff")})


@pytest.mark.parametrize("name", ["model.pt", "model.safetensors"])
def test_a_real_checkpoint_is_taken_after_a_kill_only_if_it_is_whole(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, name: str
) -> None:
    monkeypatch.chdir(tmp_path)
    save = torch.save if name.endswith(".pt") else safetensors.torch.save_file

    def after_writing(size: int, missing_bytes: int) -> int:
        save({"weights": torch.ones(size)}, "source")
        whole = Path("source").read_bytes()
        Path("source").write_bytes(whole[: len(whole) - missing_bytes])
        rank = ["sh", "-c", f"cp source saved/{name}; kill -9 $$"]
        words = [*COORD, "--checkpoint-dir=saved", "--collect_interval=1h", *rank]
        assert subprocess.run(words, env=ENVIRONMENT, check=False).returncode == 1
        load = torch.load if name.endswith(".pt") else safetensors.torch.load_file
        return len(load(f"job/checkpoint/{name}")["weights"])

    assert after_writing(1000, 0) == 1000
    assert after_writing(2000, 0) == 2000
    assert after_writing(3000, 1) == 2000
