"""`gpu-check correctness`."""

import contextlib
import filecmp
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import programs

from . import decoders, driver, ranks, sensors
from .models import BASE, SMALL
from .parity import Parity
from .processes import Failure
from .session import Metrics, Session, Skipped, json_lines, options
from .training import TOLERANCES, Jobs, agree

SANITIZERS = ["memcheck", "racecheck", "synccheck"]
# Parts of the names of cuBLASLt's kernels, whose barriers are not ours to check.
VENDOR_KERNELS = ["gemm", "cutlass", "nvjet", "cublas"]


def conformance(session: Session, depth: str) -> str:
    def show(line: str) -> None:
        if line.startswith(("running", "FAILED")):
            session.say(f"        {line}")

    def run_in(precision: str) -> str:
        words = programs.command("coord", "check-gpu", depth=depth, precision=precision)
        with session.start(words, share=0.6) as process:
            return process.finish(show)

    # Most of the time goes to making and comparing numbers, which takes one of the host's cores.
    precisions = [precision for precision in TOLERANCES if driver.has(precision)]
    with ThreadPoolExecutor(len(precisions)) as pool:
        output = "".join(pool.map(run_in, precisions))
    return f"{sum(line.startswith('ok') for line in output.splitlines())} cases"


def on_the_cpu(session: Session) -> str:
    """A machine with GPUs often has instruction sets that the developer's lacks."""
    depth = "quick" if session.flags.small else "full"
    output = session.run(programs.command("coord", "check-gpu", device="cpu", depth=depth))
    sets = [line.split()[1] for line in output.splitlines() if line.startswith("ok")]
    return f"{len(sets)} cases, with {', '.join(dict.fromkeys(sets))}"


def describe_machine(session: Session) -> None:
    """For whoever reads the logs. What the doctor finds wrong is no failure of the check."""
    words = programs.command("coord", "doctor", timeout=20)
    with contextlib.suppress(Failure):
        session.run(words)


def sanitized(session: Session, tool: str) -> None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    program = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)
    if not program:
        raise Skipped("it is neither on the PATH nor in CUDA_HOME")
    words = [program, "--tool", tool, "--target-processes", "all", "--error-exitcode", "1"]
    for name in VENDOR_KERNELS if tool != "memcheck" else []:
        words += ["--kernel-name-exclude", f"kns={name}"]
    # The other two slow a kernel down far more, so they get the card's best precision only.
    precision = [] if tool == "memcheck" else ["--precision=auto"]
    depth = "quick" if session.flags.small else "full"
    words += programs.command("coord", "check-gpu", *precision, depth=depth)
    with session.start(words, share=0.6) as process:
        try:
            process.finish()
        except Failure:
            if "Device not supported" in process.output():
                raise Skipped("it does not support this device") from None
            raise


def one_gpu(jobs: Jobs, precision: str) -> str:
    driver.require(precision)
    return same_as_cpu(jobs, precision)


def same_as_cpu(jobs: Jobs, precision: str) -> str:
    words = jobs.recipe(device=jobs.session.device, ranks=1, precision=precision)
    first, second = jobs.train(words), jobs.train(words)
    remark = jobs.agrees_with_cpu(first, precision)
    weights = "final/model.safetensors"
    if not filecmp.cmp(first / weights, second / weights, shallow=False):
        raise Failure("two runs gave different weights")
    return remark


def all_gpus(jobs: Jobs) -> str:
    if driver.card_count() < 2:
        raise Skipped("there is one GPU")
    return jobs.agrees_with_cpu(jobs.train(jobs.recipe(device="cuda", precision="f32")), "f32")


class BertParity(Parity):
    def __init__(self, jobs: Jobs) -> None:
        steps = 3 if jobs.session.flags.small else 10
        self.schedule = {"num_train_steps": steps, "num_warmup_steps": 1, "learning_rate": 1e-3}
        super().__init__(jobs, self.schedule)

    def shards(self) -> Path:
        return self.jobs.inputs.shards(self.jobs.length, 16 * self.jobs.length)

    def train_peer(self, shards: Path) -> Metrics:
        config = self.jobs.inputs.config(self.jobs.model)
        flags = {"shards": shards, "config": config, "save_to": self.start, **self.schedule}
        with self.jobs.session.peer("parity", 0.25, **flags) as peer:
            return json_lines(peer.finish())


def large_job(jobs: Jobs, batch: int) -> list[str]:
    model, length = (SMALL, 32) if jobs.session.flags.small else (BASE, 512)
    return options(
        input_file=jobs.inputs.shards(length, 600 * length),
        bert_config_file=jobs.inputs.config(model),
        train_batch_size=batch,
        learning_rate=1e-4,
        num_warmup_steps=1,
        num_train_steps=100,
    )


def at_full_size(jobs: Jobs) -> str:
    """cuBLASLt picks its kernels by shape, so small jobs do not vouch for large ones."""
    words = large_job(jobs, 4)
    on_gpu = jobs.session.first_steps(3, [*words, f"--device={jobs.session.device}", "--ranks=1"])
    return agree(on_gpu, jobs.session.first_steps(3, [*words, "--device=cpu"]), 2e-2)


def filling_batch(jobs: Jobs) -> None:
    batch = (4 if jobs.session.flags.small else 1024) * driver.card_count()
    steps = jobs.session.first_steps(2, [*large_job(jobs, batch), "--device=cuda"])
    if not all(step["loss"] and step["grad_norm"] for step in steps):
        raise Failure("the loss or the gradient is not finite")


def run(session: Session, launch_flags: list[str]) -> None:
    jobs = Jobs(session, launch_flags)
    parity = BertParity(jobs)
    checks: dict[str, Callable[[], str | None]] = {}
    depth = "quick" if session.flags.small else "production"
    checks["every operation agrees with the reference"] = partial(conformance, session, depth)
    checks["the CPU's instruction sets agree with the reference"] = partial(on_the_cpu, session)
    for tool in SANITIZERS:
        checks[f"compute-sanitizer's {tool}"] = partial(sanitized, session, tool)
    for precision in TOLERANCES:
        name = f"{precision} gives the CPU's losses, and the same bits twice"
        checks[name] = partial(one_gpu, jobs, precision)
    checks["two NCCL ranks on one card give the CPU's losses"] = partial(ranks.two_ranks, jobs)
    for stage, precision in [(1, "f32"), (3, "f32"), (3, "bf16")]:
        checks[f"two ranks sharded at stage {stage} give the CPU's losses in {precision}"] = (
            partial(ranks.two_ranks, jobs, precision, zero_stage=stage, state_copies=1)
        )
    checks["all GPUs give the CPU's losses"] = partial(all_gpus, jobs)
    for precision in TOLERANCES:
        checks[f"{precision} agrees with PyTorch"] = partial(parity.check, precision)
    decoder = decoders.DecoderParity(jobs)
    for precision in TOLERANCES:
        checks[f"a decoder in {precision} agrees with PyTorch"] = partial(decoder.check, precision)
    if not launch_flags:
        checks["a large model gives the CPU's losses"] = partial(at_full_size, jobs)
        checks["a large decoder gives the CPU's losses"] = partial(decoders.at_full_size, jobs)

    session.check_together(checks, partial(describe_machine, session))
    # These need the card to themselves: one for the ranks' deadlines, and two for its memory.
    session.check("a killed rank rejoins the same run", partial(ranks.killed_rank, jobs))
    for copies, source in [(1, "a backup"), (2, "the second copy")]:
        sharded = partial(ranks.killed_rank, jobs, zero_stage=3, state_copies=copies)
        session.check(f"a killed sharded rank gets its pieces from {source}", sharded)
    session.check("the status has the card's sensors", partial(sensors.sensors, session))
    if not launch_flags:
        session.check("a batch that fills every card trains", partial(filling_batch, jobs))
        session.check("a decoder trains on a long record", partial(decoders.long_record, jobs))
