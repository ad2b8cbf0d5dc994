"""Attention over packed prefix trees: our kernels on a GPU, and SDPA tree by tree on a CPU."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.nn import functional as F

from runtime.devices import fused
from runtime.families.backbone import rotate
from runtime.training.kernel import TILES, TreeKernels
from runtime.training.packing import Indices
from runtime.training.segments import cut_tiles, find_segments


class TreeLayout:
    """Where a row's tokens stand. Megatron passes it to each layer as the attention mask."""

    def __init__(self, ends: Indices, tree_sizes: Sequence[int], cos: Tensor, sin: Tensor) -> None:
        self._cos, self._sin = cos, sin
        self._tree_sizes = list(tree_sizes)
        if cos.is_cuda:
            segments = find_segments(ends)
            self._segments, *tiles = (
                torch.from_numpy(table.astype(np.int32, order="C")).to(
                    cos.device, non_blocking=True
                )
                for table in (segments, *(cut_tiles(segments, size) for size in TILES))
            )
            self._tiles = dict(zip(TILES, tiles, strict=True))
        else:
            self._masks = _dense_masks(torch.from_numpy(ends), self._tree_sizes)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Takes and returns [tokens, heads, dim]."""
        inputs = *_rotate_both(queries, keys, self._cos, self._sin), values
        if queries.is_cuda:
            attended: Tensor = TreeKernels.apply(*inputs, self._segments, self._tiles)  # type: ignore[no-untyped-call]
            return attended
        by_tree = (x.transpose(0, 1)[None].split(self._tree_sizes, 2) for x in inputs)
        trees = [
            F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            for q, k, v, mask in zip(*by_tree, self._masks, strict=True)
        ]
        return torch.cat(trees, dim=2)[0].transpose(0, 1)


class TreeAttention(torch.nn.Module):
    """Megatron's `core_attention`. Context ranks trade their tokens for a share of the heads."""

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()
        self._group = parallel_state.get_context_parallel_group()

    def forward(
        self, queries: Tensor, keys: Tensor, values: Tensor, layout: TreeLayout, **_: Any
    ) -> Tensor:
        inputs = [x.squeeze(1) for x in (queries, keys, values)]
        if (ranks := self._group.size()) == 1:
            attended = layout.attend(*inputs)
        else:
            attended = all_to_all(self._group, layout.attend(*map(self._by_heads, inputs)))
            attended = attended.unflatten(0, (ranks, -1)).transpose(0, 1)
        return attended.reshape(len(attended), 1, -1)

    def _by_heads(self, own: Tensor) -> Tensor:
        """From [tokens / ranks, heads, dim] to [tokens, heads / ranks, dim]."""
        ranks = self._group.size()
        # Where KV heads are fewer than the ranks, several ranks get the same one.
        own = own.repeat_interleave(ranks // math.gcd(ranks, own.shape[1]), dim=1)
        traded: Tensor = all_to_all(self._group, own.unflatten(1, (ranks, -1)).transpose(0, 1))
        return traded.flatten(0, 1)


@fused(0, 1, 2, 3)
def _rotate_both(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rotate(queries, cos, sin), rotate(keys, cos, sin)


def _dense_masks(ends: Tensor, tree_sizes: list[int]) -> list[Tensor]:
    places = torch.arange(len(ends)).split(tree_sizes)
    return [(place <= place[:, None]) & (place[:, None] < ends[place]) for place in places]
