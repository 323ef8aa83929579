"""The table of the time that a step spends in each kernel."""

from collections import Counter
from pathlib import Path

from .goals import Case
from .session import Metrics, json_lines, metrics_of
from .timed_jobs import TimedJobs

KERNELS_SHOWN = 14
# It takes the gradient's norm, so its calls count the steps.
ONCE_A_STEP = "sum_of_squares"


class Totals:
    """Each kernel's calls and time so far. A job replaces the file once in each step."""

    def __init__(self, path: Path) -> None:
        kernels = json_lines(path.read_text())
        self.calls = Counter({kernel["kernel"]: kernel["calls"] for kernel in kernels})
        self.milliseconds = {kernel["kernel"]: kernel["milliseconds"] for kernel in kernels}
        self.steps = self.calls[ONCE_A_STEP]


def mean_step(jobs: TimedJobs, case: Case) -> Metrics:
    """In a run of its own, since the events that time the kernels slow the step.

    Only steps from the middle count: the first are cold, and a job's last has more forward passes.
    """
    warm, timed = jobs.step_counts(case)
    path = jobs.session.path("kernel-times").with_suffix(".jsonl")
    with jobs.session.launch(jobs.words(case), COORD_KERNEL_TIMES=str(path)) as (launch, job):
        # Until then, the file may hold the times of the checks before step 1.
        launch.wait_until(lambda: len(metrics_of(job)) >= warm, f"step {warm}")
        first = Totals(path)
        launch.wait_until(lambda: Totals(path).steps >= first.steps + timed, "the last timed step")
        last = Totals(path)
    steps = last.steps - first.steps
    return [
        {
            "kernel": name,
            "calls": calls / steps,
            "milliseconds": (last.milliseconds[name] - first.milliseconds.get(name, 0)) / steps,
        }
        for name, calls in (last.calls - first.calls).items()
    ]


def longest_first(kernels: Metrics) -> Metrics:
    """The shortest ones share a row."""
    kernels = sorted(kernels, key=lambda kernel: -kernel["milliseconds"])
    if rest := kernels[KERNELS_SHOWN:]:
        sums = {key: sum(kernel[key] for kernel in rest) for key in ["calls", "milliseconds"]}
        kernels[KERNELS_SHOWN:] = [{"kernel": f"{len(rest)} others", **sums}]
    return kernels


def time_kernels(jobs: TimedJobs, case: Case) -> None:
    kernels = longest_first(mean_step(jobs, case))
    total = sum(kernel["milliseconds"] for kernel in kernels)
    rows = [["kernel", "calls a step", "ms a step", "share"]]
    for kernel in kernels:
        calls, time = kernel["calls"], kernel["milliseconds"]
        rows.append([kernel["kernel"], f"{calls:.0f}", f"{time:.2f}", f"{time / total:.1%}"])
    jobs.session.table(f"{case}: {total:.1f} ms a step in kernels", rows)
