"""`gpu-check paths`: what each of coord's fast paths saves in a step."""

import statistics
from dataclasses import replace
from functools import partial

from . import driver
from .goals import Case, cases
from .processes import Failure
from .session import Session
from .timed_jobs import TimedJobs

PLAIN, TRY = "COORD_PLAIN_KERNELS", "COORD_TRY_KERNELS"
PATHS = ["merged_sums", "bias_sums", "gelu", "dgelu", "tuning", "tall_warps"]
HOPPER = 9
# These are off by default before Hopper, so there they are turned on. The second needs the first.
TRIED = {"gelu": "gelu", "dgelu": "gelu,dgelu"}
DEFAULT = "the default"
UNDER_MUON = {DEFAULT: {}, "batched_products off": {PLAIN: "batched_products"}}


def settings(major: int) -> dict[str, dict[str, str]]:
    """The name and the variables of each run, on a card of this compute capability."""
    runs: dict[str, dict[str, str]] = {DEFAULT: {}, f"{DEFAULT} again": {}}
    for path in PATHS:
        if major < HOPPER and path in TRIED:
            runs[f"{TRIED[path]} on"] = {TRY: TRIED[path]}
        else:
            runs[f"{path} off"] = {PLAIN: path}
    return runs


def rows(milliseconds: dict[str, float]) -> list[list[str]]:
    default = milliseconds.get(DEFAULT)
    return [
        [name, f"{time:.2f}", f"{time / default - 1:+.1%}" if default and name != DEFAULT else "-"]
        for name, time in milliseconds.items()
    ]


def time_paths(jobs: TimedJobs, case: Case, runs: dict[str, dict[str, str]]) -> None:
    milliseconds: dict[str, float] = {}

    def time(name: str) -> str:
        timing = jobs.time(case, **runs[name])
        milliseconds[name] = 1e3 * statistics.mean(timing.step_seconds())
        return timing.remark()

    try:
        for name in runs:
            jobs.session.check(f"{case} with {name}", partial(time, name))
    finally:
        jobs.session.table(str(case), [["paths", "ms a step", "change"], *rows(milliseconds)])


def run(session: Session) -> None:
    # The caller's own settings would change what "the default" means.
    for variable in [PLAIN, TRY]:
        session.environment.pop(variable, None)
    session.check("the card", lambda: driver.first_card()[0])
    try:
        jobs, runs = TimedJobs(session), settings(driver.first_card()[1])
    except (Failure, OSError):
        # There is no card, as the check above has said.
        return
    bert, llama = (cases(mode, session.flags.small)[0] for mode in ["speed", "decoder-speed"])
    time_paths(jobs, bert, runs)
    time_paths(jobs, llama, runs)
    time_paths(jobs, replace(llama, optimizer="muon"), UNDER_MUON)
