"""The goals for one H100 in bf16, and whether measurements meet them."""

from dataclasses import dataclass, field

from . import models
from .models import Model
from .processes import Failure

# The peer's set-ups, with their names in a table.
SETUPS = {
    "graphs": "PyTorch with CUDA graphs",
    "compiled": "PyTorch without them",
    "plain": "plain Hugging Face",
}
FAST_SETUPS = {"graphs", "compiled"}


@dataclass
class Measured:
    # Real tokens a second, for coord and for each of the peer's set-ups that ran.
    rates: dict[str, float] = field(default_factory=dict)
    operations_a_token: float = 0
    padding: float = 0
    matmul_rate: float = 0


@dataclass(frozen=True)
class OverStrongest:
    least: float

    def __str__(self) -> str:
        return f"{self.least}x the strongest PyTorch"

    def baseline(self, measured: Measured) -> float | None:
        if not FAST_SETUPS <= measured.rates.keys():
            return None
        return max(measured.rates.get(name, 0) for name in SETUPS)


@dataclass(frozen=True)
class OverGraphs:
    least: float

    def __str__(self) -> str:
        return f"{self.least}x PyTorch with CUDA graphs"

    def baseline(self, measured: Measured) -> float | None:
        return measured.rates.get("graphs")


@dataclass(frozen=True)
class OfMatmulRate:
    least: float

    def __str__(self) -> str:
        return f"{self.least:.0%} of the matmul rate"

    def baseline(self, measured: Measured) -> float | None:
        return measured.operations_a_token and measured.matmul_rate / measured.operations_a_token


@dataclass(frozen=True)
class AbovePublished:
    system: str
    rate: float
    least: float = 1

    def __str__(self) -> str:
        return f"above {self.system}'s published {self.rate:,} tokens a second"

    def baseline(self, measured: Measured) -> float | None:
        return self.rate


# Coord's tokens a second must reach `least` times the baseline's, or pass a published figure.
Goal = OverStrongest | OverGraphs | OfMatmulRate | AbovePublished


def ratio(goal: Goal, measured: Measured) -> float | None:
    ours, theirs = measured.rates.get("coord"), goal.baseline(measured)
    return ours / theirs if ours and theirs else None


def verdict(goal: Goal, measured: Measured) -> tuple[str, str]:
    """The ratio as a table shows it, and what that means."""
    found = ratio(goal, measured)
    if found is None:
        return "-", "UNMEASURED"
    is_met = found > goal.least if isinstance(goal, AbovePublished) else found >= goal.least
    shown = f"{found:.1%}" if isinstance(goal, OfMatmulRate) else f"{found:.2f}x"
    return shown, "met" if is_met else "MISSED"


@dataclass(frozen=True)
class Case:
    model: Model
    length: int
    goals: tuple[Goal, ...] = ()
    # Of a micro-batch, with its padding.
    tokens: int = 32768
    micro_batches: int = 1
    # PyTorch's side has AdamW only.
    optimizer: str = "adamw"

    def __str__(self) -> str:
        under = "" if self.optimizer == "adamw" else f" under {self.optimizer}"
        return f"{self.model.name} at {self.length} ({self.step_tokens} tokens a step){under}"

    @property
    def step_tokens(self) -> int:
        return self.tokens * self.micro_batches

    @property
    def needs_peer(self) -> bool:
        return not all(isinstance(goal, AbovePublished) for goal in self.goals)

    def meets_its_goals(self, measured: Measured) -> None:
        verdicts = [(goal, verdict(goal, measured)[1]) for goal in self.goals]
        if problems := [f"{goal} is {word.lower()}" for goal, word in verdicts if word != "met"]:
            raise Failure("; ".join(problems))


MASKED = (OverStrongest(1.4), OfMatmulRate(0.57))
# A mode has as many cases as PyTorch can compile within its time.
CASES = {
    "speed": [
        Case(models.BASE, 128, MASKED),
        Case(models.BASE, 512, MASKED),
        Case(models.BASE, 128, (OverGraphs(1.25),), tokens=4096),
    ],
    "large-speed": [Case(models.LARGE, 128, MASKED), Case(models.LARGE, 512, MASKED)],
    "modernbert-speed": [Case(models.MODERNBERT, 1024, MASKED)],
    "decoder-speed": [
        Case(models.LLAMA_135M, 2048, (OverStrongest(1.15),)),
        # Twice as many tokens would bring PyTorch close to 80 GB.
        Case(models.LLAMA_1B, 2048, (OverStrongest(1.15), OfMatmulRate(0.7)), tokens=16384),
        # The step is llmq's own, of 524,288 tokens.
        Case(models.QWEN2, 1024, (AbovePublished("llmq", 150_000),), micro_batches=16),
    ],
}
SMALL_CASES = {
    "speed": [Case(models.SMALL, 16, (*MASKED, OverGraphs(1.25)), tokens=64)],
    "large-speed": [Case(models.SMALL, 32, MASKED, tokens=64)],
    "modernbert-speed": [Case(models.SMALL_MODERNBERT, 16, MASKED, tokens=64)],
    "decoder-speed": [
        Case(models.SMALL_DECODER, 16, (OverStrongest(1.15),), tokens=64),
        Case(models.SMALL_DECODER, 16, (AbovePublished("llmq", 150_000),), 16, micro_batches=2),
    ],
}


def cases(mode: str, small: bool) -> list[Case]:
    return (SMALL_CASES if small else CASES)[mode]
