"""The table of the time that a step spends in each kernel, beside the ledger's estimate."""

from collections import Counter, defaultdict
from pathlib import Path

import programs

from . import driver
from .goals import Case
from .models import Decoder
from .processes import Failure
from .session import Metrics, json_lines, metrics_of, options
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


def ledger(jobs: TimedJobs, case: Case) -> dict[str, float]:
    """The milliseconds that `coord plan` gives each kernel, for records with no padding."""
    flags = options(
        card=driver.first_card()[0],
        model_config=jobs.inputs.config(case.model),
        max_seq_length=case.length,
        train_batch_size=case.tokens // case.length,
        optimizer="adamw",
    )
    flags += ["--attend_across_documents"] if isinstance(case.model, Decoder) else []
    output = jobs.session.run(programs.command("coord", "plan", "--ledger", "--json", *flags))
    milliseconds: dict[str, float] = defaultdict(float)
    for part, entries in json_lines(output)[0]["estimate"]["ledger"].items():
        times = case.micro_batches if part == "micro_batch" else 1
        for entry in entries:
            milliseconds[entry["kernel"]] += 1e3 * times * entry["seconds"]
    return milliseconds


def longest_first(kernels: Metrics) -> Metrics:
    """The shortest ones share a row."""
    kernels = sorted(kernels, key=lambda kernel: -kernel["milliseconds"])
    if rest := kernels[KERNELS_SHOWN:]:
        keys = ["calls", "milliseconds", "estimate"]
        sums = {key: sum(kernel[key] for kernel in rest) for key in keys}
        kernels[KERNELS_SHOWN:] = [{"kernel": f"{len(rest)} others", **sums}]
    return kernels


def time_kernels(jobs: TimedJobs, case: Case) -> str | None:
    measured, remark = mean_step(jobs, case), None
    try:
        estimates = ledger(jobs, case)
    except Failure as reason:
        estimates, remark = {}, f"there is no ledger to compare with\n{reason}"
    kernels = longest_first([it | {"estimate": estimates.get(it["kernel"], 0)} for it in measured])
    total = sum(kernel["milliseconds"] for kernel in kernels)
    rows = [["kernel", "calls a step", "ms a step", "share", "ms in the ledger"]]
    for kernel in kernels:
        calls, time, estimate = kernel["calls"], kernel["milliseconds"], kernel["estimate"]
        cells = [f"{calls:.0f}", f"{time:.2f}", f"{time / total:.1%}"]
        rows.append([kernel["kernel"], *cells, f"{estimate:.3f}" if estimate else "-"])
    title = f"{case}: {total:.1f} ms a step in kernels"
    title += f", and {sum(estimates.values()):.1f} in the ledger" if estimates else ""
    jobs.session.table(title, rows)
    return remark
