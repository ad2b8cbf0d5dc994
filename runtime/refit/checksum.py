"""A checksum that is cheap enough to take of every tensor at every refit, where it lives."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor


def checksums(tensors: Iterable[Tensor]) -> list[int]:
    """Sums each tensor's bits in blocks, and weights the blocks so that their order counts.

    Integer sums are exact in any order, so CPUs and GPUs agree. It guards against faults, not
    against forgery.
    """
    blocks = [_block_sums(tensor) for tensor in tensors]
    # All tensors are weighted at once: a model with experts has thousands, and each call costs.
    sums = torch.cat(blocks)
    counts = torch.tensor([len(of_tensor) for of_tensor in blocks], device=sums.device)
    ends = counts.cumsum(dim=0)
    firsts = (ends - counts).repeat_interleave(counts, output_size=len(sums))
    places = torch.arange(len(sums), device=sums.device) - firsts
    totals = (sums * (2 * places + 1)).cumsum(dim=0)[ends - 1]
    return totals.diff(prepend=totals.new_zeros(1)).tolist()


def _block_sums(tensor: Tensor) -> Tensor:
    words = tensor.reshape(-1).view(torch.int32 if tensor.nbytes % 4 == 0 else torch.uint8)
    return words.view(-1, math.gcd(len(words), 1024)).sum(dim=1, dtype=torch.int32)
