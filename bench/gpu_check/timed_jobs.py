"""The jobs that are timed. They do the work that PyTorch's side does, and nothing more."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from .goals import Case
from .inputs import Inputs
from .models import Decoder, ModernBert
from .processes import Failure
from .session import Metrics, Session, metrics_of, options

LEARNING_RATE = 1e-5
# Every job is cut short long before, which spares it the time to save a large model.
STEPS = 1000
RECIPE = options(
    learning_rate=LEARNING_RATE,
    num_warmup_steps=0,
    clip_norm=1,
    z_loss=0,
    do_eval=False,
    eval_on_start=False,
    num_train_steps=STEPS,
    save_checkpoints_steps=STEPS,
    device="cuda",
    ranks=1,
)
# Twenty steps of the usual size, or more of a smaller one.
TIMED_TOKENS = 20 * 32768


@dataclass
class Timing:
    """It runs from the end of the first step on. Its means let stalls count, as the peer's do."""

    steps: Metrics
    # The launch's warnings of fast paths that failed their check.
    fallbacks: list[str]

    def step_seconds(self) -> list[float]:
        return [later["time"] - earlier["time"] for earlier, later in pairwise(self.steps)]

    def tokens_a_second(self) -> float:
        return float(sum(step["tokens"] for step in self.steps[1:]) / sum(self.step_seconds()))

    def remark(self) -> str:
        seconds = self.step_seconds()
        spread = f"steps of {1e3 * min(seconds):.1f} to {1e3 * max(seconds):.1f} ms"
        return "; ".join([spread, *self.fallbacks])


class TimedJobs:
    def __init__(self, session: Session) -> None:
        self.session, self.inputs = session, Inputs(session)

    def step_counts(self, case: Case) -> tuple[int, int]:
        """To warm up, and to time."""
        if self.session.flags.small:
            return 1, 2
        return 4 if case.micro_batches == 1 else 2, max(4, TIMED_TOKENS // case.step_tokens)

    def shards(self, case: Case) -> Path:
        tokens = 1024 if self.session.flags.small else TIMED_TOKENS
        if isinstance(case.model, Decoder):
            return self.inputs.packed_shards(case.length, tokens)
        # ModernBERT's masks are stored too, at its own rate, so that both sides get the same ones.
        percent = 30 if isinstance(case.model, ModernBert) else 15
        # A few documents that are cut short would give most of the records at a great length.
        return self.inputs.shards(case.length, tokens, percent, short_percent=0)

    def words(self, case: Case) -> list[str]:
        # PyTorch's fastest attention takes each record as one text, so both sides do.
        as_one_text = ["--attend_across_documents"] if isinstance(case.model, Decoder) else []
        own = options(
            input_file=self.shards(case),
            optimizer=case.optimizer,
            bert_config_file=self.inputs.config(case.model),
            train_batch_size=case.step_tokens // case.length,
            micro_batch_size=case.tokens // case.length,
        )
        return [*own, *as_one_text, *RECIPE]

    def time(self, case: Case, changes: Sequence[str] = (), **variables: str) -> Timing:
        warm, timed = self.step_counts(case)
        count = warm + timed
        with self.session.launch([*self.words(case), *changes], **variables) as (process, job):
            process.wait_until(lambda: len(metrics_of(job)) >= count, f"step {count}")
        steps = metrics_of(job)[warm - 1 : count]
        if not all(step["loss"] and step["grad_norm"] for step in steps):
            raise Failure("the loss or the gradient is not finite")
        log = process.stderr.read_text(errors="replace").splitlines()
        return Timing(steps, [line for line in log if "plain kernels in place of" in line])
