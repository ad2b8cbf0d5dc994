"""The GPU kernels of `attention`.

A program takes one KV head of one tile. Where rows are too few to fill the GPU, it takes only a
part of the tile's span. A second kernel merges all parts of both spans.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.config.engine import PAGE
from runtime.engines.embedded.attention import Spans
from runtime.engines.embedded.overlap import options, start_next, wait

_PROGRAMS, _MOST_PARTS = 1024, 8
_LAUNCH = {"num_warps": 4, "num_stages": 2}


@triton.jit  # type: ignore[untyped-decorator]
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    tiles: tl.tensor,
    pages: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    start_next(OVERLAPS)
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * 3, tl.program_id(0) % KV_HEADS
    span, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if count == 0:
        return
    # A lane is one query head of one row.
    lane, column = tl.arange(0, LANES), tl.arange(0, WIDTH)
    row, head, used = first + lane // RATIO, kv_head * RATIO + lane % RATIO, lane // RATIO < count
    inside = used[:, None] & (column < DIM)
    query_at = (row * KV_HEADS * RATIO + head)[:, None] * DIM + column
    length = tl.load(lengths + row * 2 + span, mask=used, other=0).to(tl.int32)
    longest = tl.max(length)
    own_pages = pages + tl.load(starts + first * 2 + span) // PAGE
    part, parts = tl.program_id(1), tl.num_programs(1)
    wait(OVERLAPS)
    query = tl.load(queries + query_at, mask=inside, other=0.0)

    within = tl.arange(0, SLOTS)[:, None] * (KV_HEADS * DIM) + column
    peak = tl.full([LANES], -1e30, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    output = tl.zeros([LANES, WIDTH], tl.float32)
    for begin in range(part * SLOTS, longest, parts * SLOTS):
        slot = begin + tl.arange(0, SLOTS)
        token = tl.load(own_pages + begin // PAGE).to(tl.int64) * PAGE + begin % PAGE
        at = (token * KV_HEADS + kv_head) * DIM + within
        present = (slot < longest)[:, None] & (column < DIM)
        key = tl.load(keys + at, mask=present, other=0.0)
        value = tl.load(values + at, mask=present, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * SCALE
        scores = tl.where(slot < length[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * decay + tl.sum(weights, 1)
        output = tl.dot(
            weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee"
        )
        peak = new_peak

    total = tl.maximum(total, 1e-30)
    result_at = ((row * KV_HEADS * RATIO + head) * 2 + span) * parts + part
    tl.store(outputs + result_at[:, None] * DIM + column, output / total[:, None], mask=inside)
    tl.store(log_sums + result_at, peak + tl.log(total), mask=used)


@triton.jit  # type: ignore[untyped-decorator]
def _merge(
    outputs: tl.tensor,
    log_sums: tl.tensor,
    merged: tl.tensor,
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    start_next(OVERLAPS)
    wait(OVERLAPS)
    head, column = tl.program_id(0) * HEADS + tl.arange(0, HEADS), tl.arange(0, WIDTH)
    part = head[:, None] * PARTS + tl.arange(0, PARTS)
    log_sum = tl.load(log_sums + part)
    weights = tl.exp(log_sum - tl.max(log_sum, 1)[:, None])
    output = tl.load(outputs + part[:, :, None] * DIM + column, mask=column < DIM)
    output = tl.sum(output * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
    tl.store(merged + head[:, None] * DIM + column, output, mask=column < DIM)


def attend_tiles(spans: Spans, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    rows, heads, dim = queries.shape
    kv_heads, width = keys.shape[1], max(16, triton.next_power_of_2(dim))
    parts = min(triton.next_power_of_2(-(-_PROGRAMS // (rows * kv_heads))), _MOST_PARTS)
    outputs = queries.new_empty((rows, heads, 2 * parts, dim), dtype=torch.float32)
    log_sums = queries.new_empty((rows, heads, 2 * parts), dtype=torch.float32)
    _attend[(len(spans.tiles) * kv_heads, parts)](
        queries.contiguous(),
        keys,
        values,
        spans.starts.contiguous(),
        spans.lengths.contiguous(),
        spans.tiles.contiguous(),
        spans.pages,
        outputs,
        log_sums,
        SCALE=dim**-0.5,
        KV_HEADS=kv_heads,
        RATIO=heads // kv_heads,
        DIM=dim,
        LANES=max(16, triton.next_power_of_2(spans.tile_rows * heads // kv_heads)),
        SLOTS=128 // keys.element_size(),
        WIDTH=width,
        PAGE=PAGE,
        **_LAUNCH,
        **options(keys.device),
    )
    merged, together = queries.new_empty((rows, heads * dim)), math.gcd(heads, 4)
    _merge[(rows * heads // together,)](
        outputs, log_sums, merged, together, 2 * parts, dim, width, **options(keys.device)
    )
    return merged
