"""Attention over a paged KV cache, in which a group's prompt is stored and read once.

Each query row attends to two spans of the cache: its group's prompt, and its own tokens so far.
Neighbouring rows whose span starts at the same slot form a tile, which reads that span once. The
spans are attended apart and merged by their log-sum-exp. Prefill, decoding and recomputing the
cache after a refit are all this one operation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime.config.engine import PAGE

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From queries [rows, heads, dim] and the cache's keys and values [tokens, kv_heads, dim] to
[rows, heads * dim]."""


@dataclass(frozen=True)
class Spans:
    starts: Tensor
    """[rows, 2]: the first slot of the shared span and of the row's own."""
    lengths: Tensor
    """[rows, 2]. The own span ends with the row's slot; the shared one may be empty."""
    tiles: Tensor
    """[tiles, 3]: which span, the first row, and how many rows (0 for padding)."""
    tile_rows: int
    pages: Tensor
    """Where in the cache each page of slots is."""


def in_cache(pages: Tensor, slots: Tensor) -> Tensor:
    return pages[slots // PAGE].long() * PAGE + slots % PAGE


def find_tiles(starts: NDArray[np.int64], tile_rows: int) -> NDArray[np.int64]:
    """Cuts each run of rows with one start into tiles of at most `tile_rows`."""
    tiles = []
    rows = np.arange(len(starts))
    for span in range(2):
        opens_run = np.diff(starts[:, span], prepend=-1) != 0
        place_in_run = rows - np.maximum.accumulate(rows * opens_run)
        first = rows[place_in_run % tile_rows == 0]
        tiles.append(np.stack([np.full_like(first, span), first, np.diff(first, append=len(rows))]))
    return np.concatenate(tiles, axis=1).T


def attention(spans: Spans) -> Attend:
    """Prepares what every layer shares."""
    if spans.starts.is_cuda:
        from runtime.engines.embedded.kernel import attend_tiles

        return partial(attend_tiles, spans)
    parts = [_Gathered(spans, span, tiles) for span in range(2) for tiles in _alike(spans, span)]

    def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = torch.empty(2, *queries.shape)
        log_sums = torch.empty(outputs.shape[:-1])
        for part in parts:
            for whole, own in zip((outputs, log_sums), part(queries, keys, values), strict=True):
                whole[part.span].index_copy_(0, part.rows, own)
        merged = torch.lerp(
            outputs[1], outputs[0], (log_sums[0] - log_sums[1]).sigmoid()[..., None]
        )
        return merged.flatten(1).to(queries.dtype)

    return attend


def _alike(spans: Spans, span: int) -> list[Tensor]:
    """Sorts a span's tiles by height and length, so that a long one does not pad all the rest."""
    tiles = spans.tiles[(spans.tiles[:, 0] == span) & (spans.tiles[:, 2] > 0)]
    _, first, count = tiles.T
    sizes = torch.stack([count, spans.lengths[first + count - 1, span]], dim=1)
    kinds = (sizes / torch.tensor(_SMALL_TILE)).clamp(min=1).log2().ceil()
    kinds = 64 * kinds[:, 0] + kinds[:, 1]
    return [tiles[kinds == kind] for kind in kinds.unique()]


class _Gathered:
    """The CPU's way: some tiles of one span, padded into a batch."""

    def __init__(self, spans: Spans, span: int, tiles: Tensor) -> None:
        _, first, count = tiles.T
        places = torch.arange(int(count.max()))
        real = places < count[:, None]
        self._rows = first[:, None] + places * real
        self._real = real.flatten().nonzero()[:, 0]
        self.span, self.rows = span, self._rows[real]
        lengths = spans.lengths[self._rows, span]
        offsets = torch.arange(max(int(lengths.max()), 1))
        hidden = offsets >= lengths[..., None]
        slots = spans.starts[first, span, None] + offsets * ~hidden.all(dim=1)
        self._slots = in_cache(spans.pages, slots)
        self._bias = (hidden * _NEVER)[:, None]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        def gather(source: Tensor, index: Tensor) -> Tensor:
            picked = source.index_select(0, index.flatten()).float()
            return picked.view(*index.shape, *source.shape[1:]).transpose(1, 2)

        # Unlike `scaled_dot_product_attention`, it also returns the log-sum-exp.
        results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            gather(queries, self._rows),
            gather(keys, self._slots),
            gather(values, self._slots),
            attn_mask=self._bias,
        )
        outputs, log_sums = (
            result.transpose(1, 2).flatten(0, 1).index_select(0, self._real) for result in results
        )
        return outputs, log_sums


# Finite, so an empty span gets no weight instead of NaN.
_NEVER = -1e30
# The rows and the length up to which padding costs less than another batch.
_SMALL_TILE = 16, 64
