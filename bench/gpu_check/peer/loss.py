"""The output layer and its cross-entropy, a chunk of rows at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

CHUNK_ROWS = 4096
# cuBLAS is much slower on rows of logits that are not aligned, as BERT's 30,522 are not.
CLASS_ROUNDING = 64


def softmax_gradient(
    logits: Tensor, bias: Tensor | None, labels: Tensor, weights: Tensor, classes: int
) -> tuple[Tensor, Tensor]:
    """The weighted loss, and its gradient by the logits. Columns from `classes` on are padding."""
    columns = torch.arange(logits.shape[1], device=logits.device)
    scores = logits.float() if bias is None else logits.float() + bias
    log_probs = scores.masked_fill(columns >= classes, -torch.inf).log_softmax(1)
    loss = -(log_probs.gather(1, labels[:, None])[:, 0] * weights).sum()
    gradient = (log_probs.exp() - (columns == labels[:, None]).float()) * weights[:, None]
    return loss, gradient.to(logits.dtype)


class ChunkedLoss(torch.autograd.Function):  # type: ignore[misc]
    """Takes each chunk's gradients in the forward pass, so no logit is kept or computed twice.

    PyTorch's own chunked `linear_cross_entropy` is opaque to `torch.compile`. Here `softmax` is
    `softmax_gradient`, compiled.
    """

    @staticmethod
    def forward(
        context: Any,
        hidden: Tensor,
        table: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        weights: Tensor,
        softmax: Callable[..., tuple[Tensor, Tensor]],
    ) -> Tensor:
        classes, table = len(table), table.to(hidden.dtype)
        if extra := -classes % CLASS_ROUNDING:
            table = pad(table, (0, 0, 0, extra))
        bias = None if bias is None else pad(bias, (0, extra))
        hidden_grad, table_grad = torch.empty_like(hidden), torch.empty_like(table)
        losses: list[Tensor] = []
        bias_grads: list[Tensor] = []
        # Chunks of one size, as far as can be, share one compilation.
        count = -(-len(hidden) // CHUNK_ROWS)
        chunks = (values.chunk(count) for values in (hidden, hidden_grad, labels, weights))
        for rows, rows_grad, row_labels, row_weights in zip(*chunks, strict=True):
            loss, gradient = softmax(rows @ table.T, bias, row_labels, row_weights, classes)
            torch.mm(gradient, table, out=rows_grad)
            table_grad.addmm_(gradient.T, rows, beta=1 if losses else 0)
            losses.append(loss)
            if bias is not None:
                bias_grads.append(gradient.sum(0, dtype=torch.float32))
        bias_grad = torch.stack(bias_grads).sum(0)[:classes] if bias_grads else None
        context.save_for_backward(hidden_grad, table_grad[:classes], bias_grad)
        return torch.stack(losses).sum()

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, table_grad, bias_grad = context.saved_tensors
        bias_grad = None if bias_grad is None else bias_grad * scale
        # With an axis, the scale also widens the table's gradient to f32 in the same pass.
        return hidden_grad * scale, table_grad * scale[None], bias_grad, None, None, None
