"""The GPU kernel of `attention`: a program for each tile and KV head, both spans in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit  # type: ignore[untyped-decorator]
def _attend(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    tiles: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    SCALE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    RATIO: tl.constexpr,
    DIM: tl.constexpr,
    LANES: tl.constexpr,
    SLOTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * 3, tl.program_id(0) % KV_HEADS
    span, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2)
    if count == 0:
        return
    # A lane is one query head of one row.
    lane, column = tl.arange(0, LANES), tl.arange(0, WIDTH)
    row, head, used = first + lane // RATIO, kv_head * RATIO + lane % RATIO, lane // RATIO < count
    inside = used[:, None] & (column < DIM)
    query_at = (row * KV_HEADS * RATIO + head)[:, None] * DIM + column
    query = tl.load(queries + query_at, mask=inside, other=0.0)
    length = tl.load(lengths + row * 2 + span, mask=used, other=0).to(tl.int32)
    longest = tl.max(length)
    base = (tl.load(starts + first * 2 + span) * KV_HEADS + kv_head) * DIM

    peak = tl.full([LANES], -1e30, tl.float32)
    total = tl.zeros([LANES], tl.float32)
    output = tl.zeros([LANES, WIDTH], tl.float32)
    for begin in range(0, longest, SLOTS):
        slot = begin + tl.arange(0, SLOTS)
        at = base + slot[:, None] * (KV_HEADS * DIM) + column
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
    result_at = (row * 2 + span) * KV_HEADS * RATIO + head
    tl.store(outputs + result_at[:, None] * DIM + column, output / total[:, None], mask=inside)
    tl.store(log_sums + result_at, peak + tl.log(total), mask=used)


def attend_tiles(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    starts: Tensor,
    lengths: Tensor,
    tiles: Tensor,
    tile_rows: int,
) -> tuple[Tensor, Tensor]:
    rows, heads, dim = queries.shape
    kv_heads = keys.shape[1]
    outputs = queries.new_empty((rows, 2, heads, dim), dtype=torch.float32)
    log_sums = queries.new_empty((rows, 2, heads), dtype=torch.float32)
    _attend[(len(tiles) * kv_heads,)](
        queries.contiguous(),
        keys,
        values,
        starts.contiguous(),
        lengths.contiguous(),
        tiles.contiguous(),
        outputs,
        log_sums,
        SCALE=dim**-0.5,
        KV_HEADS=kv_heads,
        RATIO=heads // kv_heads,
        DIM=dim,
        LANES=max(16, triton.next_power_of_2(tile_rows * heads // kv_heads)),
        SLOTS=128 // keys.element_size(),
        WIDTH=max(16, triton.next_power_of_2(dim)),
        num_warps=4,
        num_stages=2,
    )
    return outputs, log_sums
