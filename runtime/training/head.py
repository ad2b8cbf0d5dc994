"""Log-probabilities of the taken actions, in fp32, holding a bounded number of logits."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from runtime.devices import fused
from runtime.products import add_gradient, destination, fp32_logits, gradient_total, product

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**29}
# A CPU has memory to spare, and making logits again would be a twentieth of a small model's step.
KEPT_CHUNKS = {"cpu": 4, "cuda": 0}


def cell_logprobs(hidden: Tensor, head: Tensor, targets: Tensor, temperature: float) -> Tensor:
    """From [steps, hidden] states and a [cells * choices, hidden] head, returns [steps, cells]."""
    logprobs: Tensor = _Head.apply(hidden, head, targets, 1 / temperature)
    return logprobs


class _Head(torch.autograd.Function):
    """Keeps each softmax's normaliser, and for the gradient makes again the logits not kept."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, head: Tensor, targets: Tensor, scale: float
    ) -> Tensor:
        logprobs = hidden.new_empty(targets.shape, dtype=torch.float32)
        log_sums = torch.empty_like(logprobs)
        kept: list[Tensor] = []
        for rows, logits in _chunks(hidden, head, targets.shape[1]):
            logprobs[rows], log_sums[rows] = _normalise(logits, targets[rows], scale)
            if len(kept) < KEPT_CHUNKS[hidden.device.type]:
                kept.append(logits)
        context.save_for_backward(hidden, head, targets, log_sums, *kept)
        context.scale, context.total = scale, gradient_total(head)
        return logprobs

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        hidden, head, targets, log_sums, *kept = context.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        total, returned = destination(context, head)
        upstream = upstream.contiguous()
        for rows, logits in _chunks(hidden, head, targets.shape[1], kept):
            logit_grad = _logit_grad(
                logits, targets[rows], log_sums[rows], upstream[rows], context.scale, head.dtype
            )
            hidden_grad[rows] = product(logit_grad, head.T)
            if total is not None:
                add_gradient(total, logit_grad, hidden[rows])
        return hidden_grad, returned, None, None


def _chunks(
    hidden: Tensor, head: Tensor, cells: int, kept: Sequence[Tensor] = ()
) -> Iterator[tuple[slice, Tensor]]:
    steps = len(hidden)
    count = min(steps, -(-steps * len(head) // LOGITS_PER_CHUNK[hidden.device.type]))
    for index in range(count):
        rows = slice(index * steps // count, (index + 1) * steps // count)
        if index < len(kept):
            yield rows, kept[index]
        else:
            yield rows, fp32_logits(hidden[rows], head).unflatten(1, (cells, -1))


@fused(0, 1)
def _normalise(logits: Tensor, targets: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    log_sums = (logits * scale).logsumexp(dim=-1)
    return logits.gather(-1, targets[..., None])[..., 0] * scale - log_sums, log_sums


@fused(0, 1, 2, 3)
def _logit_grad(
    logits: Tensor,
    targets: Tensor,
    log_sums: Tensor,
    upstream: Tensor,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    taken = torch.arange(logits.shape[-1], device=logits.device) == targets[..., None]
    probabilities = (logits * scale).sub_(log_sums[..., None]).exp_()
    return (
        taken.float().sub_(probabilities).mul_((upstream * scale)[..., None]).to(dtype).flatten(1)
    )
