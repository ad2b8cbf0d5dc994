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
    sums = []
    for tensor in tensors:
        flat = tensor.reshape(-1)
        words = flat.view(torch.int32 if flat.nbytes % 4 == 0 else torch.uint8)
        blocks = words.view(-1, math.gcd(len(words), 1024)).sum(dim=1, dtype=torch.int32)
        sums.append((blocks * torch.arange(1, 2 * len(blocks), 2, device=flat.device)).sum())
    return torch.stack(sums).tolist()
