"""`gpu-check speed` and the other modes that hold coord to its goals for speed."""

import statistics
from functools import partial

from . import driver, goals
from .goals import FAST_SETUPS, SETUPS, Case, Measured
from .kernel_times import time_kernels
from .processes import Failure
from .session import Session, json_lines
from .timed_jobs import LEARNING_RATE, TimedJobs


class Speed:
    def __init__(self, session: Session) -> None:
        self.session, self.jobs = session, TimedJobs(session)
        self.cases = goals.cases(session.flags.mode, session.flags.small)
        self.measured = {case: Measured() for case in self.cases}

    def time_coord(self, case: Case) -> str:
        measured = self.measured[case]
        lengths, predictions = self.jobs.inputs.census(self.jobs.shards(case))
        measured.padding = 1 - statistics.mean(lengths) / case.length
        measured.operations_a_token = case.model.operations(lengths, predictions) / sum(lengths)
        timing = self.jobs.time(case)
        measured.rates["coord"] = timing.tokens_a_second()
        return timing.remark()

    def time_peer(self, case: Case) -> str:
        flags, measured, remarks = self.session.flags, self.measured[case], []
        warm, timed = self.jobs.step_counts(case)
        is_unhurried = flags.whole_graph or flags.small or len(self.cases) == 1
        with self.session.peer(
            "speed",
            1 if is_unhurried else 0.4,
            shards=self.jobs.shards(case),
            config=self.jobs.inputs.config(case.model),
            batch=case.tokens // case.length,
            warm=warm,
            timed=timed,
            learning_rate=LEARNING_RATE,
            matmul_size=128 if flags.small else 8192,
            compile="whole" if flags.whole_graph else "layers",
        ) as peer:
            failure = None
            try:
                peer.finish()
            except Failure as reason:
                failure = reason
            finally:
                for result in json_lines(peer.output()):
                    measured.matmul_rate = result.pop("matmul", measured.matmul_rate)
                    if "attention" in result:
                        remarks.append(f"its attention prefers {result.pop('attention')}")
                    measured.rates |= result
        if failure and not FAST_SETUPS <= measured.rates.keys():
            raise failure
        if failure:
            remarks.append(f"plain Hugging Face, which no goal needs, is left out\n{failure}")
        return "; ".join(remarks)

    def tabulate(self) -> None:
        rates = [["real tokens a second", "padding", "coord", *SETUPS.values(), "matmul, TFLOP/s"]]
        verdicts = [["work", "goal", "measured", "verdict"]]
        for case, measured in self.measured.items():
            if not measured.rates:
                continue
            found = [measured.rates.get(name) for name in ["coord", *SETUPS]]
            cells = [f"{rate:,.0f}" if rate else "-" for rate in found]
            matmul = f"{measured.matmul_rate / 1e12:.3g}" if measured.matmul_rate else "-"
            rates.append([str(case), f"{measured.padding:.1%}", *cells, matmul])
            verdicts += [[str(case), str(it), *goals.verdict(it, measured)] for it in case.goals]
        self.session.table(f"Speed, with PyTorch on {self.session.flags.peer_device}", rates)
        self.session.table("The goals, which are set for one H100 in bf16", verdicts)


def run(session: Session) -> None:
    speed = Speed(session)
    with_peer = [case for case in speed.cases if case.needs_peer]
    session.check("the card", lambda: driver.first_card()[0])
    # The peer takes longest, so it comes last, where running out of time costs least.
    try:
        for case in speed.cases:
            session.check(f"coord trains {case}", partial(speed.time_coord, case))
        for case in with_peer:
            name = f"the kernels of {case} are timed"
            session.check(name, partial(time_kernels, speed.jobs, case))
        for case in with_peer:
            session.check(f"PyTorch trains {case}", partial(speed.time_peer, case))
        for case, measured in speed.measured.items():
            session.check(f"the goals for {case}", partial(case.meets_its_goals, measured))
    finally:
        speed.tabulate()
