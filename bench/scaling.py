"""The speed table's rows for two ranks of one thread against one, at twice the batch.

Beside each measured step it reports, on standard error, what scaling_model.py predicts."""

import statistics
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import programs
from all_reduce import time_ring
from goals import Options, Row
from live_job import ENDLESS, LiveJob
from namespaces import ONE_HOST, Site, two_hosts
from scaling_model import BERTS, Link, step_seconds

CARGO_TARGETS = ["--example", "time_all_reduce"]
# A rank's batch, and the steps that are timed after the first.
RUNS = {"bert_mini": (32, 5), "bert_base": (8, 2)}
PEER, UNIT = "one rank", "tokens/s for each rank"
LIMITED = "two ranks of bert_base over a link whose all-reduce takes half a step"
# No goal of its own asks for it, so one round is enough.
ROUNDED = f"{LIMITED}, with bf16 gradients"
PROBE_BYTES = 8 << 20


@dataclass(frozen=True)
class Pace:
    """Of one rank's share of a step."""

    seconds: float
    tokens: float
    waited: float
    """Seconds for the all-reduce, and for a rank that is slower or has more tokens."""

    @property
    def speed(self) -> float:
        return self.tokens / self.seconds


@dataclass(frozen=True)
class Pair:
    """One round's run of two ranks."""

    alone: Pace
    together: Pace
    link: Link
    predicted: float


@dataclass(frozen=True)
class Trial:
    arch: str
    shards: Path
    scratch: Path

    def train(self, sites: Sequence[Site], precision: str = "f32") -> Pace:
        batch, steps = RUNS[self.arch]
        recipe = ENDLESS | {"input_file": self.shards, "arch": self.arch, "threads": 1}
        recipe |= {"train_batch_size": batch * len(sites), "allreduce_precision": precision}
        with (
            tempfile.TemporaryDirectory(dir=self.scratch) as folder,
            LiveJob(Path(folder), recipe, sites[0].enter) as job,
        ):
            for site in sites:
                job.add_host(site.address, site.enter)
            job.launch(profile=True)
            job.wait_for("the timed steps", lambda: job.last_step()["step"] > steps, poll=0.2)
            first, *timed = job.metrics()[: steps + 1]
        tokens = sum(step["tokens"] for step in timed) / len(sites)
        waited = sum(step["profile"].get("all_reduce_wait", 0) for step in timed)
        return Pace((timed[-1]["time"] - first["time"]) / steps, tokens / steps, waited / steps)

    def pair(self, alone: Pace, sites: Sequence[Site], link: Link, precision: str = "f32") -> Pair:
        together = self.train(sites, precision)
        compute, gradient_bytes = together.tokens / alone.speed, {"f32": 4, "bf16": 2}[precision]
        predicted = step_seconds(BERTS[self.arch], compute, 2, link, gradient_bytes)
        return Pair(alone, together, link, predicted)

    def pair_on_one_host(self, alone: Pace) -> Pair:
        return self.pair(alone, ONE_HOST, measure_link(ONE_HOST, 8 * PROBE_BYTES))

    def pair_over_limited_link(self, alone: Pace, precision: str) -> Pair:
        model = BERTS[self.arch]
        wanted = 4 * (model.matrices + model.embeddings) / (alone.seconds / 2)
        with two_hosts() as hosts:
            free = measure_link(hosts.sites, PROBE_BYTES)
            # Headers and acknowledgements take some of the rate, which a second try makes up for.
            hosts.limit(wanted)
            hosts.limit(wanted * wanted / measure_link(hosts.sites, PROBE_BYTES).bandwidth)
            link = replace(free, bandwidth=measure_link(hosts.sites, PROBE_BYTES).bandwidth)
            return self.pair(alone, hosts.sites, link, precision)


def measure_link(sites: Sequence[Site], probe_bytes: int) -> Link:
    """Unless a link is limited, the ranks' own copying sets its speed."""
    latency, seconds = time_ring(sites, [(4, 50), (probe_bytes, 1)])
    return Link(probe_bytes / seconds, latency, copy_rate=probe_bytes / seconds)


def row(work: str, goal: float, pairs: Sequence[Pair]) -> Row:
    details = {
        "alone_seconds": [pair.together.tokens / pair.alone.speed for pair in pairs],
        "link_megabytes_per_second": [pair.link.bandwidth / 1e6 for pair in pairs],
        "predicted_seconds": [pair.predicted for pair in pairs],
        "measured_seconds": [pair.together.seconds for pair in pairs],
        "waited_seconds": [pair.together.waited for pair in pairs],
    }
    medians = (f"{name} {statistics.median(figures):.3f}" for name, figures in details.items())
    print(f"{work}: {', '.join(medians)}", file=sys.stderr)
    ours, theirs = [it.together.speed for it in pairs], [it.alone.speed for it in pairs]
    return Row(work, PEER, UNIT, goal, ours, theirs, percent=True, details=details)


def rows(options: Options) -> Iterator[Row]:
    for arch in RUNS:
        local = f"two ranks of {arch} on one host"
        wires = {LIMITED: "f32", ROUNDED: "bf16"} if arch == "bert_base" else {}
        goals = {local: 0.95} | dict.fromkeys(wires, 0.8)
        pairs: dict[str, list[Pair]] = {work: [] for work in goals if options.wants(work)}
        if not pairs:
            continue
        shards = programs.make_shards(options.corpus, options.scratch / arch, 128, 1)
        trial = Trial(arch, shards, options.scratch)
        for _ in range(options.rounds):
            alone = trial.train(ONE_HOST[:1])
            for work in [it for it in pairs if it != ROUNDED or not pairs[it]]:
                try:
                    pairs[work].append(
                        trial.pair_over_limited_link(alone, wires[work])
                        if work in wires
                        else trial.pair_on_one_host(alone)
                    )
                except PermissionError as error:
                    del pairs[work]
                    yield Row(work, PEER, UNIT, goals[work], percent=True, absent=str(error))
        yield from (row(work, goals[work], rounds) for work, rounds in pairs.items())
