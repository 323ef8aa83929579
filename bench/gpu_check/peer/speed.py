"""Times each of PyTorch's set-ups on the same batches, which are on the device beforehand."""

import argparse
import gc
import sys
import traceback
from collections.abc import Callable
from functools import cached_property, partial

import pytorch_bert
import torch
from pytorch_bert import Batch
from torch import Tensor

from . import backends, hugging_face
from .batches import balanced, full_records, on_device
from .bert import LeanBert
from .lean import Lean
from .llama import LeanLlama
from .modernbert import LeanModernBert
from .timing import best_type, matmul_rate, report, seconds_for
from .training import Trainer, graphed

MASKED_MODELS: dict[str, type[Lean]] = {"bert": LeanBert, "modernbert": LeanModernBert}


class Setups:
    """They take turns to train one model. Each returns its real tokens a second."""

    def __init__(self, flags: argparse.Namespace) -> None:
        self.flags, self.dtype = flags, best_type(flags.device)
        self.model = hugging_face.build(flags.config, flags.device)
        self.trainer = Trainer(self.model, self.dtype, flags.learning_rate)
        masked = MASKED_MODELS.get(self.model.config.model_type)
        records = (pytorch_bert.read_records if masked else full_records)(flags.shards)
        self.padded = balanced(records, flags.batch, flags.warm + flags.timed)
        length = records["input_ids"].shape[1]
        self.lean = (masked or LeanLlama)(self.model, length, self.dtype, flags.compile)
        self.batches = [on_device(batch, flags.device) for batch in self.lean.prepare(self.padded)]
        self.lean_step = partial(self.trainer.step, self.lean.loss)

    @cached_property
    def backend(self) -> str:
        name = backends.fastest(self.lean, self.batches[0])
        report(attention=name)
        return name

    def token_rate(self, step: Callable[[int], Tensor]) -> float:
        flags, losses = self.flags, []
        seconds = seconds_for(
            lambda index: losses.append(step(index)), flags.warm, flags.timed, flags.device
        )
        if not losses[-1].isfinite():
            raise RuntimeError("the loss is not finite")
        return sum(int(batch["input_mask"].sum()) for batch in self.padded[flags.warm :]) / seconds

    def compiled(self) -> float:
        with backends.preferring(self.backend, self.dtype):
            return self.token_rate(lambda index: self.lean_step(self.batches[index]))

    def graphs(self) -> float:
        with backends.preferring(self.backend, self.dtype):
            step = graphed(self.lean_step, self.batches[0])
            return self.token_rate(lambda index: step(self.batches[index]))

    def plain(self) -> float:
        steps = [self.micro_batches(batch) for batch in self.padded]
        return self.token_rate(lambda index: self.trainer.step(self.plain_loss, *steps[index]))

    def micro_batches(self, records: Batch) -> list[Batch]:
        """With a larger vocabulary than BERT's, a whole batch's logits would not fit in 80 GB."""
        given = on_device(hugging_face.arguments(self.model, records), self.flags.device)
        count = 1 if isinstance(self.lean, LeanBert) else 2
        chunks = zip(*(values.chunk(count) for values in given.values()), strict=True)
        return [dict(zip(given, chunk, strict=True)) for chunk in chunks]

    def plain_loss(self, arguments: Batch) -> Tensor:
        with torch.autocast(self.flags.device, self.dtype, enabled=self.dtype != torch.float32):
            return self.model(**arguments).loss


def run(flags: argparse.Namespace) -> None:
    """Goes on past a set-up that fails. The one that no goal needs comes last."""
    if flags.device == "cuda":
        # The default stream cannot be captured, and autograd ties each gradient to its stream.
        torch.cuda.set_stream(torch.cuda.Stream())
    report(matmul=matmul_rate(flags.matmul_size, flags.device))
    setups, failed = Setups(flags), []
    for setup in [setups.compiled, setups.graphs, setups.plain]:
        try:
            report(**{setup.__name__: setup()})
        except Exception:  # noqa: BLE001 - the compiler raises errors of many kinds
            traceback.print_exc()
            failed.append(setup.__name__)
        gc.collect()
    if failed:
        sys.exit(f"these set-ups failed: {', '.join(failed)}")
