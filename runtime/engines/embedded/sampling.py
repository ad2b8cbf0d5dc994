"""Draws from a softmax with random numbers that belong to the sample, not to its batch slot."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from runtime.devices import fused

_BLOCK = 512
_GREEDY = 1e-5


def random_stream(seed: int, steps: int, cells: int) -> NDArray[np.float64]:
    """The uniforms of one sample: two for each cell of each step."""
    return np.random.default_rng(seed).random((steps, cells, 2))


@fused(0, 1, 2)
def draw(logits: Tensor, temperatures: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a choice and its log-probability for each cell of [rows, cells, choices] logits.

    It inverts the distribution function twice, for a block of choices and then within it. So the
    logits are read once, and rare choices keep the probability that one long fp32 sum would lose.
    """
    scales = 1 / temperatures.clamp(min=_GREEDY)[:, None, None]
    padded = F.pad(logits * scales, (0, -logits.shape[-1] % _BLOCK), value=-torch.inf)
    block_sums = torch.unflatten(padded, -1, (-1, _BLOCK)).logsumexp(dim=-1)
    columns = _invert(block_sums, uniforms[..., :1]) * _BLOCK
    columns = columns + torch.arange(_BLOCK, device=logits.device)
    last = logits.shape[-1] - 1
    block = (logits.gather(-1, columns.clamp(max=last)) * scales).where(columns <= last, -torch.inf)
    place = _invert(block, uniforms[..., 1:])
    logprobs = block.gather(-1, place)[..., 0] - block_sums.logsumexp(dim=-1)
    return columns.gather(-1, place)[..., 0].clamp(max=last), logprobs.clamp(max=0)


def _invert(logits: Tensor, uniforms: Tensor) -> Tensor:
    bounds = logits.double().softmax(dim=-1).cumsum(dim=-1)
    return (bounds[..., :-1] <= uniforms * bounds[..., -1:]).sum(dim=-1, keepdim=True)
