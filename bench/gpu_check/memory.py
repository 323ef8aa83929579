"""`gpu-check memory`: twice the batches of Google's BERT fit in the same memory."""

from functools import partial

from . import driver
from .goals import Case
from .models import BASE, LARGE, SMALL
from .processes import Failure
from .session import Session
from .timed_jobs import TimedJobs

# The largest batches in 12 GB, by length, from the README of Google's BERT.
GOOGLES_BATCHES = {
    BASE: {64: 64, 128: 32, 256: 16, 320: 14, 384: 12, 512: 6},
    LARGE: {64: 12, 128: 6, 256: 2, 320: 1, 384: 0, 512: 0},
}


def fit_batches(session: Session) -> None:
    jobs, memory_bytes, googles_batches = TimedJobs(session), 12 << 30, GOOGLES_BATCHES
    if session.flags.small:
        memory_bytes, googles_batches = 128 << 20, {SMALL: {16: 2, 32: 0}}
    rows, problems = [["model", "length", "Google's batch", "goal", "trains"]], []
    with driver.leaving_free(memory_bytes):
        for model, batches in googles_batches.items():
            for length, googles in batches.items():
                goal, verdict = max(2, 2 * googles), "yes"
                try:
                    session.first_steps(1, jobs.words(Case(model, length, tokens=goal * length)))
                except Failure as reason:
                    verdict = "NO"
                    problems.append(f"{model.name} at {length}: {str(reason).splitlines()[-1]}")
                rows.append([model.name, str(length), str(googles), str(goal), verdict])
    session.table(f"Micro-batches in {memory_bytes / 2**30:g} GiB", rows)
    if problems:
        raise Failure("\n".join([f"{len(problems)} of {len(rows) - 1} did not", *problems]))


def run(session: Session) -> None:
    session.check("the card", lambda: driver.first_card()[0])
    session.check("twice Google's batches fit", partial(fit_batches, session))
