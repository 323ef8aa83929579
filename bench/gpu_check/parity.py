"""Training on a GPU against PyTorch, from the same weights."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path

from . import driver
from .session import Metrics, metrics_of, options
from .training import TOLERANCES, Jobs, agree


class Parity(ABC):
    """PyTorch trains once in f32. One batch holds every record, so their order cannot matter."""

    def __init__(self, jobs: Jobs, recipe: Mapping[str, object]) -> None:
        self.jobs, self.recipe, self.lock = jobs, recipe, threading.Lock()
        self.start = jobs.session.path("start")
        self.theirs: Metrics = []

    @abstractmethod
    def shards(self) -> Path: ...

    @abstractmethod
    def train_peer(self, shards: Path) -> Metrics:
        """Also saves the peer's first weights to `self.start`."""

    def check(self, precision: str) -> str:
        driver.require(precision)
        shards = self.shards()
        with self.lock:
            self.theirs = self.theirs or self.train_peer(shards)
        words = options(
            input_file=shards,
            init_checkpoint=self.start,
            train_batch_size=len(self.jobs.inputs.census(shards)[0]),
            device="cuda",
            ranks=1,
            precision=precision,
            **self.recipe,
        )
        ours, tolerance = metrics_of(self.jobs.train(words)), TOLERANCES[precision]
        losses = agree(ours, self.theirs, tolerance)
        return f"{losses}, {agree(ours[:2], self.theirs[:2], tolerance, 'grad_norm')}"
