"""`gpu-check wgpu`: the wgpu backend on this machine's adapters, and its speed beside CUDA's."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import programs

from . import correctness, decoders, models, ranks
from .goals import Case
from .processes import Failure
from .session import Session, Skipped, options
from .timed_jobs import TimedJobs
from .training import Jobs

# Of the speed of our own CUDA backend in f32, on the same card.
GOAL = 0.5
CASES = [Case(models.BASE, 128, tokens=8192), Case(models.LLAMA_135M, 2048, tokens=8192)]
SMALL_CASES = [Case(models.SMALL, 16, tokens=64)]
KINDS = ["discrete", "integrated", "software"]


class Machine:
    def __init__(self, session: Session) -> None:
        self.session = session
        # The first that a job would take.
        self.adapter: dict[str, Any] = {}
        self.has_cuda = False

    def examine(self) -> str:
        with self.session.start(
            programs.command("coord", "doctor", "--json", timeout=20)
        ) as doctor:
            try:
                doctor.finish()
            except Failure:
                # It finds fault with what CUDA lacks, and reports all the same.
                if not doctor.output():
                    raise
            host = json.loads(doctor.output())["hosts"][0]
        usable = [it for it in host["adapters"] if not it["unusable"]]
        if not usable:
            raise Failure("wgpu finds no adapter that it can use")
        self.adapter = min(usable, key=lambda it: KINDS.index(it["kind"]))
        self.has_cuda = bool(host["visible_gpus"])
        return ", ".join(self.adapter[key] for key in ["name", "api", "driver", "kind"])

    def in_precision(self, precision: str, check: Callable[[str], str]) -> str:
        if precision == "fp16" and not self.adapter["has_f16"]:
            raise Skipped("the adapter has no f16")
        return check(precision)

    def conformance(self, precision: str) -> str:
        depth = "quick" if self.session.flags.small else "production"
        flags = {"device": "wgpu", "depth": depth, "precision": precision}
        output = self.session.run(programs.command("coord", "check-gpu", **flags), share=0.6)
        return f"{sum(line.startswith('ok') for line in output.splitlines())} cases"

    def speed(self, jobs: TimedJobs, case: Case) -> str:
        def rate(device: str) -> float:
            return jobs.time(case, options(device=device, precision="f32")).tokens_a_second()

        ours = rate("wgpu")
        is_same_card = self.adapter["is_nvidia"] or self.session.flags.small
        if not (self.has_cuda and is_same_card):
            raise Skipped(f"CUDA does not run this card; wgpu gives {ours:,.0f} tokens a second")
        return compared(ours, rate("cuda"))


def compared(ours: float, of_cuda: float) -> str:
    remark = f"{ours:,.0f} tokens a second against {of_cuda:,.0f}, or {ours / of_cuda:.2f}x"
    if ours < GOAL * of_cuda:
        raise Failure(remark)
    return remark


def run(session: Session) -> None:
    machine, jobs = Machine(session), Jobs(session, [])
    session.check("there is an adapter", machine.examine, is_needed=True)
    if not machine.adapter:
        return
    checks: dict[str, Callable[[], str | None]] = {}
    for precision in ["f32", "fp16"]:
        within = partial(machine.in_precision, precision)
        checks[f"every operation agrees in {precision}"] = partial(within, machine.conformance)
        name = f"{precision} gives the CPU's losses, and the same bits twice"
        checks[name] = partial(within, partial(correctness.same_as_cpu, jobs))
    checks["two ranks on one card give the CPU's losses"] = partial(ranks.two_ranks, jobs)
    checks["a large model gives the CPU's losses"] = partial(correctness.at_full_size, jobs)
    checks["a large decoder gives the CPU's losses"] = partial(decoders.at_full_size, jobs)
    session.check_together(checks)
    # These need the card to themselves.
    session.check("a killed rank rejoins the same run", partial(ranks.killed_rank, jobs))
    timed = TimedJobs(session)
    for case in SMALL_CASES if session.flags.small else CASES:
        name = f"{case} has {GOAL}x the speed of CUDA in f32"
        session.check(name, partial(machine.speed, timed, case))
