"""Attention over packed prefix trees: our kernels on a GPU, and SDPA block by block on a CPU."""

import math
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

    def __init__(self, ends: Indices, cos: Tensor, sin: Tensor) -> None:
        self._cos, self._sin = cos, sin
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
            self._blocks = _Blocks(torch.from_numpy(ends))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Takes and returns [tokens, heads, dim]."""
        inputs = *_rotate_both(queries, keys, self._cos, self._sin), values
        if queries.is_cuda:
            attended: Tensor = TreeKernels.apply(*inputs, self._segments, self._tiles)
            return attended
        return self._blocks.attend(*inputs)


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


class _Blocks:
    """Runs of queries, each with only the keys that it can see: not those of other samples."""

    def __init__(self, ends: Tensor) -> None:
        places, first = torch.arange(len(ends)), 0
        seen: list[Tensor] = []
        self._biases: list[Tensor] = []
        while first < len(ends):
            earlier = places[:first][ends[:first] > first]
            # Each block keeps its own copy of the earlier keys, so many keys call for few blocks.
            rows = places[first : first + max(_FEWEST_QUERIES, len(earlier) // 4)]
            seen.append(keys := torch.cat([earlier, rows]))
            is_visible = (keys <= rows[:, None]) & (rows[:, None] < ends[keys])
            self._biases.append(torch.where(is_visible, 0.0, -torch.inf))
            first += len(rows)
        self._seen = torch.cat(seen)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        heights, widths = zip(*(bias.shape for bias in self._biases), strict=True)
        keys, values = keys.index_select(0, self._seen), values.index_select(0, self._seen)
        runs = (
            x.transpose(0, 1)[None].split(sizes, dim=2)
            for x, sizes in ((queries, heights), (keys, widths), (values, widths))
        )
        blocks = [
            F.scaled_dot_product_attention(q, k, v, bias, enable_gqa=True)
            for q, k, v, bias in zip(*runs, self._biases, strict=True)
        ]
        return torch.cat([block[0].transpose(0, 1) for block in blocks])


_FEWEST_QUERIES = 128
