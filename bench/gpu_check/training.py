"""The correctness check's small jobs, and how two of them are compared."""

import threading
from pathlib import Path

from .inputs import SAMPLE, Inputs
from .models import SMALL, TINY
from .processes import Failure
from .session import Metrics, Session, metrics_of, options

TOLERANCES = {"f32": 1e-4, "bf16": 2e-2, "fp16": 2e-2}


def agree(found: Metrics, expected: Metrics, tolerance: float, key: str = "loss") -> str:
    if not expected or len(found) != len(expected):
        raise Failure(f"{len(found)} steps against {len(expected)}")
    worst = 0.0
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True), 1):
        # A number that is not finite is None.
        error = abs(ours[key] / theirs[key] - 1) if ours[key] and theirs[key] else float("nan")
        if not error <= tolerance:
            raise Failure(f"{key} of step {step} is {ours[key]}, against {theirs[key]}")
        worst = max(worst, error)
    return f"{key} within {worst:.1e} over {len(found)} steps"


class Jobs:
    def __init__(self, session: Session, launch_flags: list[str]) -> None:
        self.session, self.launch_flags = session, launch_flags
        self.inputs = Inputs(session)
        self.model, self.length = (SMALL, 16) if session.flags.small else (TINY, 128)
        self.lock = threading.Lock()
        self.on_cpu: Metrics = []

    def recipe(self, **changes: object) -> list[str]:
        """The flags of a small job. Those that the user gave replace its model and its length."""
        flags: dict[str, object] = {"learning_rate": 1e-3, "num_warmup_steps": 2}
        if self.launch_flags:
            return [*options(**flags | changes, input_file=SAMPLE), *self.launch_flags]
        batch, steps = (4, 3) if self.session.flags.small else (32, 20)
        flags |= {
            "input_file": self.inputs.shards(self.length, 200 * self.length),
            "bert_config_file": self.inputs.config(self.model),
            "train_batch_size": batch,
            "num_train_steps": steps,
        }
        return options(**flags | changes)

    def train(self, words: list[str]) -> Path:
        with self.session.launch(words) as (process, job):
            process.finish()
        return job

    def agrees_with_cpu(self, job: Path, precision: str) -> str:
        with self.lock:
            self.on_cpu = self.on_cpu or metrics_of(self.train(self.recipe(device="cpu")))
        return agree(metrics_of(job), self.on_cpu, TOLERANCES[precision])
