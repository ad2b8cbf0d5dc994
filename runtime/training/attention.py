"""Attention over packed prefix trees: FlexAttention on a GPU, and SDPA tree by tree on a CPU."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from runtime.devices import fused
from runtime.families.backbone import rotate

BLOCK = 128


class TreeLayout:
    """Where a row's tokens stand. Megatron passes it to each layer as the attention mask."""

    def __init__(self, ends: Tensor, tree_sizes: Sequence[int], cos: Tensor, sin: Tensor) -> None:
        self._cos, self._sin = cos, sin
        self._tree_sizes = list(tree_sizes)
        self._blocks = block_mask(ends) if ends.is_cuda else None
        self._masks = [] if ends.is_cuda else _dense_masks(ends, self._tree_sizes)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Takes and returns [tokens, heads, dim]."""
        queries, keys = _rotate_both(queries, keys, self._cos, self._sin)
        by_head = [x.transpose(0, 1)[None] for x in (queries, keys, values)]
        if self._blocks is not None:
            for x in by_head:
                torch._dynamo.maybe_mark_dynamic(x, 2)
            attended: Tensor = _flex()(*by_head, block_mask=self._blocks, enable_gqa=True)
        else:
            trees = zip(*(x.split(self._tree_sizes, 2) for x in by_head), self._masks, strict=True)
            attended = torch.cat(
                [
                    F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
                    for q, k, v, mask in trees
                ],
                dim=2,
            )
        return attended[0].transpose(0, 1)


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


@functools.cache
def _flex() -> Callable[..., Any]:
    return torch.compile(flex_attention, fullgraph=True)


def _dense_masks(ends: Tensor, tree_sizes: list[int]) -> list[Tensor]:
    places = torch.arange(len(ends)).split(tree_sizes)
    return [(place <= place[:, None]) & (place[:, None] < ends[place]) for place in places]


def block_mask(ends: Tensor) -> BlockMask:
    """Finds the empty, partial and full blocks from `ends` alone, with no token-by-token mask."""
    first = torch.arange(0, len(ends), BLOCK, device=ends.device)
    nearest, farthest = ends.view(-1, BLOCK).aminmax(dim=1)
    touched = (first <= first[:, None]) & (first[:, None] < farthest)
    full = (first < first[:, None]) & (first[:, None] + BLOCK <= nearest)

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        flags = blocks[None, None].int()
        return flags.sum(dim=-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()

    def visible(_: Tensor, __: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    mask: BlockMask = BlockMask.from_kv_blocks(
        *listed(touched & ~full), *listed(full), BLOCK_SIZE=BLOCK, mask_mod=visible
    )
    return mask
