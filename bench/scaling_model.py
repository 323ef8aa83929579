"""A model of a data-parallel step. Run alone, it prints a projection for 8 to 1,024 GPUs.

scaling.py checks the model against runs of two CPU ranks. No GPU was measured."""

import argparse
import math
from dataclasses import dataclass

VOCABULARY, POSITIONS, MASKED_SHARE = 30_522, 512, 0.15
# Of a step's arithmetic. Only this part can hide an all-reduce.
BACKWARD_SHARE = 2 / 3
GPUS_IN_A_HOST = 8
TABLE_PIECES = 8


@dataclass(frozen=True)
class Bert:
    layers: int
    width: int

    @property
    def embeddings(self) -> int:
        """The parameters whose gradients are final only when the backward pass is over."""
        return (VOCABULARY + POSITIONS) * self.width

    @property
    def matrices(self) -> int:
        """The others, less biases and gains."""
        return (12 * self.layers + 2) * self.width**2

    def flops(self, length: int) -> float:
        """Of training on one sequence."""
        attention = 2 * self.layers * length * self.width
        vocabulary = MASKED_SHARE * VOCABULARY * self.width
        return 6 * length * (self.matrices + attention + vocabulary)


BERTS = {"bert_mini": Bert(4, 256), "bert_base": Bert(12, 768), "bert_large": Bert(24, 1024)}


@dataclass(frozen=True)
class Link:
    bandwidth: float
    """Bytes a second in each direction."""
    latency: float
    """Seconds for a hop."""
    copy_rate: float = math.inf
    """The bytes that a rank moves in a second taken from its arithmetic. GPUs lose none."""


def step_seconds(
    model: Bert, compute: float, ranks: int, link: Link, gradient_bytes: int = 4, buckets: int = 16
) -> float:
    """`compute` is the step of one rank alone, on its share of the batch."""
    sent = gradient_bytes * 2 * (ranks - 1) / ranks
    hops = 2 * (ranks - 1) * link.latency
    early = sent * model.matrices / link.bandwidth + buckets * hops
    late = sent * model.embeddings / link.bandwidth + hops
    backward = BACKWARD_SHARE * compute + sent * model.matrices / link.copy_rate
    return (1 - BACKWARD_SHARE) * compute + max(backward, early) + late


def sharded_step_seconds(
    model: Bert, compute: float, ranks: int, link: Link, stage: int, copies: int
) -> float:
    """Likewise with sharded state, in one micro-batch and 16-bit weights.

    A broadcast or a reduce takes its bytes once over every link, and an all-reduce nearly twice."""
    hops = (ranks - 1) * link.latency
    rounds = 1 if copies == 1 else 2 * (ranks - 1) / ranks

    def gather(parameters: int, pieces: int) -> float:
        return 2 * parameters / link.bandwidth + pieces * hops

    def reduce(parameters: int, pieces: int) -> float:
        return 4 * rounds * parameters / link.bandwidth + copies * pieces * hops

    pieces = 6 * model.layers
    layers, table = gather(model.matrices, pieces), gather(model.embeddings, TABLE_PIECES)
    forward = table + max((1 - BACKWARD_SHARE) * compute, layers)
    summed, table_summed = reduce(model.matrices, pieces), reduce(model.embeddings, TABLE_PIECES)
    if stage == 1:
        return forward + max(BACKWARD_SHARE * compute, summed) + table_summed
    # The table also predicts, so it is gathered and reduced twice. It fills its pool, and so
    # overlaps nothing.
    return forward + table + max(BACKWARD_SHARE * compute, layers + summed) + 2 * table_summed


def project(flags: argparse.Namespace) -> None:
    model, counts = BERTS[flags.arch], [8 << doubling for doubling in range(8)]
    compute = flags.batch * model.flops(flags.length) / (flags.tflops * 1e12)
    latency, within = flags.latency_us / 1e6, flags.host_gbyte * 1e9
    state = f"stage {flags.zero_stage}, --state_copies {flags.state_copies}, " * bool(
        flags.zero_stage
    )
    print(
        f"A projection, not a measurement: {flags.arch}, {flags.batch} sequences of "
        f"{flags.length} on each GPU at {flags.tflops:g} TFLOP/s ({compute:.3f} s a step alone), "
        f"{state}f32 gradients,\none ring, {flags.latency_us:g} µs a hop, {GPUS_IN_A_HOST} GPUs in a "
        f"host at {flags.host_gbyte:g} GB/s.\n"
    )
    print(f"| Projected efficiency, by GPUs | {' | '.join(f'{count:,}' for count in counts)} |")
    print("|---" * (1 + len(counts)) + "|")
    for gigabits in flags.network_gbit:
        cells = []
        for gpus in counts:
            bandwidth = within if gpus <= GPUS_IN_A_HOST else min(within, gigabits * 1e9 / 8)
            link = Link(bandwidth, latency)
            if flags.zero_stage:
                sharding = (flags.zero_stage, flags.state_copies)
                step = sharded_step_seconds(model, compute, gpus, link, *sharding)
            else:
                step = step_seconds(model, compute, gpus, link)
            cells.append(f"{compute / step:.0%}")
        print(f"| {gigabits:,g} Gbit/s for each host | {' | '.join(cells)} |")


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--arch", choices=BERTS, default="bert_large", help="the model")
    for name, default, meaning in [
        ("length", 512, "tokens in a sequence"),
        ("batch", 32, "sequences on each GPU, in one micro-batch"),
        ("tflops", 150, "what a GPU sustains alone"),
        ("host_gbyte", 200, "GB/s between the GPUs of a host"),
        ("latency_us", 3, "microseconds for a hop"),
    ]:
        parser.add_argument(f"--{name}", type=positive, default=default, help=meaning)
    parser.add_argument("--zero_stage", type=int, choices=[0, 1, 3], default=0, help="as in coord")
    parser.add_argument("--state_copies", type=int, choices=[1, 2], default=2, help="as in coord")
    networks = [25, 100, 400, 1600]
    parser.add_argument(
        "--network_gbit", type=positive, nargs="+", default=networks, help="Gbit/s for each host"
    )
    project(parser.parse_args())


if __name__ == "__main__":
    main()
