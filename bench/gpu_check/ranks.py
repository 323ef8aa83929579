"""Two ranks on one card. NCCL allows that between hosts, so each worker claims its own."""

import contextlib
import json
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import programs

from .processes import Failure, Process
from .session import Metrics, Session, json_lines, metrics_of, options
from .training import Jobs, agree

ENDLESS = {"num_train_steps": 10**6, "save_checkpoints_steps": 10**6}


def port_of(worker: Process) -> int:
    worker.wait_until(lambda: "\n" in worker.output(), "it listened")
    return int(worker.output().splitlines()[0].rpartition(":")[2])


@contextlib.contextmanager
def two_hosts(session: Session) -> Iterator[Path]:
    """The hosts file of two workers that both offer the first card."""
    first_card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    hosts, lines = session.path("hosts"), []
    with contextlib.ExitStack() as workers:
        for name in ["first", "second"]:
            state = session.path("worker")
            worker = session.start(
                programs.command(
                    "coord-worker", listen="127.0.0.1:0", state_dir=state, device=session.device
                ),
                CUDA_VISIBLE_DEVICES=first_card,
                NCCL_HOSTID=name,
                NCCL_SOCKET_IFNAME="lo",
                NCCL_IB_DISABLE="1",
                share=1,
            )
            lines.append(f"127.0.0.1 port={port_of(workers.enter_context(worker))} slots=1\n")
        hosts.write_text("".join(lines))
        yield hosts


def two_ranks(jobs: Jobs, precision: str = "f32", **sharding: object) -> str:
    with two_hosts(jobs.session) as hosts:
        flags = {"nodes": hosts, "precision": precision, "min_ranks": 2}
        job = jobs.train(jobs.recipe(**flags, **sharding))
    if {step["world_size"] for step in metrics_of(job)} != {2}:
        raise Failure("not every step had two ranks")
    return jobs.agrees_with_cpu(job, precision)


def events_of(job: Path, kind: str) -> Metrics:
    return [it for it in json_lines((job / "events.jsonl").read_text()) if it["event"] == kind]


def ranks_of(session: Session, job: Path) -> Metrics:
    status = json.loads(session.run(programs.command("coord", "status", job, "--json")))
    return list(status["ranks"])


def rank_pids(session: Session, job: Path) -> list[int]:
    return [rank["pid"] for rank in ranks_of(session, job)]


def killed_rank(jobs: Jobs, **sharding: object) -> str:
    session, jobs = jobs.session, Jobs(jobs.session, [])
    words = jobs.recipe(device=session.device, precision="f32", **ENDLESS)
    with (
        two_hosts(session) as hosts,
        session.launch([*words, *options(nodes=hosts, **sharding)]) as (launch, job),
    ):

        def await_steps_on_two_ranks(since: int, what: str) -> None:
            launch.wait_until(
                lambda: sum(step["world_size"] == 2 for step in metrics_of(job)[since:]) >= 2, what
            )

        await_steps_on_two_ranks(0, "two ranks had trained")
        survivor, victim = rank_pids(session, job)
        os.kill(victim, signal.SIGKILL)
        killed_at = len(metrics_of(job))
        launch.wait_until(
            lambda: len(set(rank_pids(session, job)) - {victim}) == 2, "the rank was back"
        )
        # With one copy the job first goes back to a backup.
        launch.wait_until(lambda: len(events_of(job, "join")) >= 4, "the ranks had joined")
        await_steps_on_two_ranks(len(metrics_of(job)), "the new rank had trained")
        if any(event["step"] == 0 for event in events_of(job, "rewound")):
            raise Failure("the job went back to its start")
        if survivor not in rank_pids(session, job):
            raise Failure("the other rank was restarted too")
        disturbed = metrics_of(job)

    calm = session.first_steps(len(disturbed), [*words, "--ranks=1"])
    for ours, theirs in zip(disturbed, calm, strict=True):
        if (ours["step"], ours["batch_digest"]) != (theirs["step"], theirs["batch_digest"]):
            raise Failure(f"step {theirs['step']} read other records than in an undisturbed run")
    losses = agree(disturbed[:100], calm[:100], 1e-3)
    return f"killed after step {killed_at}, {len(calm)} equal digests, {losses}"
