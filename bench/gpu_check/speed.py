"""`gpu-check speed` and `decoder-speed`: the goals, and the time in each kernel."""

import statistics
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path

from . import driver
from .inputs import Inputs
from .models import BASE, LARGE, LLAMA_1B, QWEN3, SMALL, SMALL_DECODER, SMOLLM2, Decoder, Model
from .processes import Failure
from .session import Metrics, Session, json_lines, options

# Over the strongest PyTorch, over plain Hugging Face, and of the matmul rate. A decoder has no
# padding or masking to save on.
BERT_GOALS = (1.3, 2.5, 0.55)
DECODER_GOALS = (1.0, 1.3, 0.5)
# The largest batches in 12 GB, by length, from the README of Google's BERT.
GOOGLES_BATCHES: dict[Model, dict[int, int]] = {
    BASE: {64: 64, 128: 32, 256: 16, 320: 14, 384: 12, 512: 6},
    LARGE: {64: 12, 128: 6, 256: 2, 320: 1, 384: 0, 512: 0},
}
KERNELS_SHOWN = 14


@dataclass
class Case:
    model: Model
    length: int
    # Real tokens a second, for coord and for each of the peer's set-ups that ran.
    rates: dict[str, float] = field(default_factory=dict)
    operations_a_token: float = 0
    padding: float = 0
    matmul_rate: float = 0
    # Of a micro-batch.
    tokens: int = 32768

    def __str__(self) -> str:
        return f"{self.model.name} at {self.length}"

    def is_decoder(self) -> bool:
        return isinstance(self.model, Decoder)

    def goals(self) -> tuple[float, float, float]:
        return DECODER_GOALS if self.is_decoder() else BERT_GOALS

    def ratios(self) -> list[tuple[float | None, float]]:
        """Each goal's measure, if all that it needs has run, and the goal."""
        ours, rates = self.rates.get("coord", 0), self.rates
        strongest = "compiled" in rates and max(rates[name] for name in rates if name != "coord")
        peak = self.operations_a_token and self.matmul_rate / self.operations_a_token
        return [
            (ours / theirs if ours and theirs else None, goal)
            for theirs, goal in zip(
                [strongest, rates.get("plain"), peak], self.goals(), strict=True
            )
        ]

    def row(self) -> list[str]:
        names = ["coord", "compiled", "eager", "plain"]
        cells = [f"{self.rates[name]:,.0f}" if name in self.rates else "-" for name in names]
        for ratio, goal in self.ratios():
            shown = f"{ratio or 0:.0%}" if goal < 1 else f"{ratio or 0:.2f}x"
            cells.append("-" if ratio is None else shown + " MISSED" * (ratio < goal))
        return [str(self), f"{self.padding:.1%}", *cells]

    def meets_its_goals(self) -> None:
        if any(ratio is None for ratio, _ in self.ratios()):
            raise Failure("a measurement is missing")
        if any(ratio is not None and ratio < goal for ratio, goal in self.ratios()):
            raise Failure("see the table")


def tokens_a_second(steps: Metrics) -> float:
    """From the end of the first step on. A mean, like the peer's, so that stalls count."""
    return float(sum(step["tokens"] for step in steps[1:]) / (steps[-1]["time"] - steps[0]["time"]))


def cases(mode: str, small: bool) -> list[Case]:
    if small:
        return [Case(SMALL if mode == "speed" else SMALL_DECODER, 16, tokens=64)]
    if mode == "speed":
        return [Case(model, length) for model in [BASE, LARGE] for length in [128, 512]]
    # These leave plain Hugging Face room for all its logits in 80 GB.
    return [
        Case(SMOLLM2, 2048, tokens=16384),
        Case(QWEN3, 8192, tokens=8192),
        Case(LLAMA_1B, 2048, tokens=8192),
    ]


class Speed:
    def __init__(self, session: Session) -> None:
        self.session, self.inputs = session, Inputs(session)
        small = session.flags.small
        self.warm, self.timed = (1, 2) if small else (4, 12)
        self.cases = cases(session.flags.mode, small)
        self.memory_bytes, self.batches = 12 << 30, GOOGLES_BATCHES
        if small:
            self.memory_bytes, self.batches = 128 << 20, {SMALL: {16: 2, 32: 0}}

    def shards(self, model: Model, length: int) -> Path:
        make = self.inputs.packed_shards if isinstance(model, Decoder) else self.inputs.shards
        return make(length, 16 * self.cases[0].tokens)

    def job(self, model: Model, length: int, batch: int, steps: int = 1000) -> list[str]:
        # PyTorch's fastest attention takes each record as one text, so both sides do.
        as_one_text = ["--attend_across_documents"] if isinstance(model, Decoder) else []
        return as_one_text + options(
            input_file=self.shards(model, length),
            bert_config_file=self.inputs.config(model),
            train_batch_size=batch,
            micro_batch_size=batch,
            num_train_steps=steps,
            device="cuda",
            ranks=1,
        )

    def time_coord(self, case: Case) -> str:
        lengths, predictions = self.inputs.census(self.shards(case.model, case.length))
        case.padding = 1 - statistics.mean(lengths) / case.length
        case.operations_a_token = case.model.operations(lengths, predictions) / sum(lengths)
        words = self.job(case.model, case.length, case.tokens // case.length)
        steps = self.session.first_steps(self.warm + self.timed, words)[self.warm - 1 :]
        if not all(step["loss"] and step["grad_norm"] for step in steps):
            raise Failure("the loss or the gradient is not finite")
        case.rates["coord"] = tokens_a_second(steps)
        seconds = sorted(later["time"] - earlier["time"] for earlier, later in pairwise(steps))
        return f"steps of {1e3 * seconds[0]:.1f} to {1e3 * seconds[-1]:.1f} ms"

    def time_peer(self, case: Case) -> None:
        flags = self.session.flags
        with self.session.peer(
            "decoder_speed" if case.is_decoder() else "speed",
            1 if flags.whole_graph or flags.small else 0.25,
            shards=self.shards(case.model, case.length),
            config=self.inputs.config(case.model),
            batch=case.tokens // case.length,
            warm=self.warm,
            timed=self.timed,
            matmul_size=128 if flags.small else 8192,
            compile="whole" if flags.whole_graph else "layers",
        ) as peer:
            try:
                peer.finish()
            finally:
                for result in json_lines(peer.output()):
                    case.matmul_rate = result.pop("matmul", case.matmul_rate)
                    case.rates |= result

    def time_kernels(self, case: Case) -> None:
        """In a run of its own, since the events that time the kernels slow the step."""
        path = self.session.path("kernel-times").with_suffix(".jsonl")
        words = self.job(case.model, case.length, case.tokens // case.length, self.timed)
        with self.session.launch(words, COORD_KERNEL_TIMES=str(path)) as (launch, _):
            launch.finish()
        kernels = sorted(json_lines(path.read_text()), key=lambda kernel: -kernel["milliseconds"])
        total = sum(kernel["milliseconds"] for kernel in kernels)
        if rest := kernels[KERNELS_SHOWN:]:
            sums = {key: sum(kernel[key] for kernel in rest) for key in ["calls", "milliseconds"]}
            kernels[KERNELS_SHOWN:] = [{"kernel": f"{len(rest)} others", **sums}]
        rows = [["kernel", "calls a step", "ms a step", "share"]]
        for kernel in kernels:
            calls, time = kernel["calls"] / self.timed, kernel["milliseconds"]
            rows.append(
                [
                    kernel["kernel"],
                    f"{calls:.0f}",
                    f"{time / self.timed:.2f}",
                    f"{time / total:.1%}",
                ]
            )
        self.session.table(f"{case}: {total / self.timed:.1f} ms a step in kernels", rows)

    def fit_batches(self) -> None:
        rows, problems = [["model", "length", "Google's batch", "goal", "trains"]], []
        with driver.leaving_free(self.memory_bytes):
            for model, batches in self.batches.items():
                for length, googles in batches.items():
                    goal, verdict = max(2, 2 * googles), "yes"
                    try:
                        self.session.first_steps(1, self.job(model, length, goal))
                    except Failure as reason:
                        verdict = "NO"
                        problems.append(f"{model.name} at {length}: {str(reason).splitlines()[-1]}")
                    rows.append([model.name, str(length), str(googles), str(goal), verdict])
        self.session.table(f"Micro-batches in {self.memory_bytes / 2**30:g} GiB", rows)
        if problems:
            raise Failure("\n".join([f"{len(problems)} of {len(rows) - 1} did not", *problems]))

    def tabulate_goals(self) -> None:
        head = ["real tokens a second", "padding", "coord", "PyTorch, compiled", "PyTorch, eager"]
        over_strongest, over_plain, of_matmul = self.cases[0].goals()
        head += ["plain Hugging Face", f"over the strongest (goal {over_strongest}x)"]
        head += [f"over plain (goal {over_plain}x)", f"of the matmul rate (goal {of_matmul:.0%})"]
        matmul = max(case.matmul_rate for case in self.cases)
        tokens = " or ".join(dict.fromkeys(str(case.tokens) for case in self.cases))
        title = f"{tokens} tokens a micro-batch; PyTorch on {self.session.flags.peer_device}, "
        title += f"where a large product ran at {matmul / 1e12:.3g} TFLOP/s"
        self.session.table(title, [head, *(case.row() for case in self.cases if case.rates)])


def run(session: Session) -> None:
    speed = Speed(session)
    session.check("the card", lambda: driver.first_card()[0])
    # The peer takes longest, so it comes last, where running out of time costs least.
    for case in speed.cases:
        session.check(f"coord trains {case}", partial(speed.time_coord, case))
    for case in speed.cases[:2]:
        session.check(f"the kernels of {case} are timed", partial(speed.time_kernels, case))
    if session.flags.mode == "speed":
        session.check("twice Google's batches fit", speed.fit_batches)
    for case in speed.cases:
        session.check(f"PyTorch trains {case}", partial(speed.time_peer, case))
    for case in speed.cases:
        session.check(f"the goals for {case}", case.meets_its_goals)
    speed.tabulate_goals()
