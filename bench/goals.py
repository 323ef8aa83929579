"""What the parts of the speed table share: their options, their rows, and how rows are shown."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

Measured = TypeVar("Measured")


@dataclass(frozen=True)
class Options:
    corpus: Path
    """Text with one sentence on each line."""
    scratch: Path
    """An empty folder of the part's own, which is removed afterwards."""
    threads: int
    rounds: int
    only: Sequence[str] = ()
    """Words from --only."""

    def wants(self, work: str) -> bool:
        return all(word in work for word in self.only)


@dataclass(frozen=True)
class Row:
    """One goal. `ours` and `theirs` hold a figure for each round, in the same order.

    The ratio is ours over theirs, or the inverse for a `time`. Without a peer's figures it is
    our figure itself. It must reach `goal`, or stay under it if that is a `ceiling`.
    """

    work: str
    peer: str
    unit: str
    goal: float
    ours: Sequence[float] = ()
    theirs: Sequence[float] = ()
    time: bool = False
    ceiling: bool = False
    percent: bool = False
    absent: str = ""
    """Why this machine cannot measure the row."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further figures, for the JSON file only."""

    def ratios(self) -> list[float]:
        if not self.theirs:
            return list(self.ours)
        pairs = zip(self.ours, self.theirs, strict=True)
        return [theirs / ours if self.time else ours / theirs for ours, theirs in pairs]

    def ratio(self) -> float:
        return statistics.median(self.ratios())

    def is_missed(self) -> bool:
        if self.absent:
            return False
        return self.ratio() > self.goal if self.ceiling else self.ratio() < self.goal

    def show_ratio(self, ratio: float) -> str:
        if self.percent:
            return f"{ratio:.0%}"
        return f"{ratio:.2f}×" if self.peer else show_number(ratio)

    def show_figures(self, figures: Sequence[float]) -> str:
        return f"{show_number(statistics.median(figures))} {self.unit}" if figures else ""

    def markdown(self) -> str:
        result, verdict = f"not measured: {self.absent}", ""
        if not self.absent:
            low, high = (self.show_ratio(end(self.ratios())) for end in (min, max))
            spread = f" ({low} to {high})" if len(self.ours) > 1 else ""
            result = self.show_ratio(self.ratio()) + spread
            verdict = "missed" if self.is_missed() else "met"
        figures = map(self.show_figures, (self.ours, self.theirs))
        goal = ("at most " if self.ceiling else "") + self.show_ratio(self.goal)
        return f"| {' | '.join([self.work, self.peer, *figures, result, goal, verdict])} |"


HEADER = "| Work | Peer | coord | Peer's | Ratio (range) | Goal | |\n|---|---|---|---|---|---|---|"


def show_number(number: float) -> str:
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def alternate(
    sides: Mapping[str, Callable[[], Measured]], rounds: int
) -> dict[str, list[Measured]]:
    """Runs each side once in each round, so that a noisy spell hits them all."""
    results: dict[str, list[Measured]] = {name: [] for name in sides}
    for _ in range(rounds):
        for name, measure in sides.items():
            results[name].append(measure())
    return results
