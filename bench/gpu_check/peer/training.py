"""A training step in which the host never waits for the device, and its CUDA graph."""

from collections.abc import Callable
from functools import partial

import torch
from pytorch_bert import Batch
from torch import Tensor, nn

Step = Callable[[Batch], Tensor]
FP16_LOSS_SCALE = 1024.0


class Trainer:
    """Fused AdamW, with the gradient clipped to a norm of 1."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, learning_rate: float) -> None:
        self.weights = list(model.parameters())
        self.loss_scale = FP16_LOSS_SCALE if dtype == torch.float16 else 1.0
        self.optimizer = torch.optim.AdamW(
            self.weights, learning_rate, eps=1e-6, fused=True, capturable=self.weights[0].is_cuda
        )

    def step(self, loss_of: Step, *micro_batches: Batch) -> Tensor:
        """Returns the last micro-batch's loss."""
        for batch in micro_batches:
            loss = loss_of(batch)
            (loss * (self.loss_scale / len(micro_batches))).backward()
        norm = nn.utils.get_total_norm([weight.grad for weight in self.weights])
        # The fused kernel divides by this, as it does for a GradScaler, which saves clipping's pass.
        self.optimizer.grad_scale = norm.clamp(min=self.loss_scale)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def captured(work: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """It runs on the current stream, which must not be the default one."""
    # Compiling, tuning and the optimizer's first state must all come before the capture.
    for _ in range(2):
        work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        result = work()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def graphed(step: Step, example: Batch) -> Step:
    """The whole step as one graph. A CPU has none, and runs the step on the same fixed buffers."""
    buffers = {name: values.clone() for name, values in example.items()}
    work = partial(step, buffers)
    replay = captured(work) if example["ids"].is_cuda else work

    def run(batch: Batch) -> Tensor:
        for name, buffer in buffers.items():
            buffer.copy_(batch[name])
        return replay()

    return run
