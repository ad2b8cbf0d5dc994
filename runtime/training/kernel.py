"""The GPU kernels of tree attention, and of its gradient.

No tile crosses a segment's edge. So no work goes to tokens that a query cannot see, except above
the diagonal of a segment's own tiles. Scores are in base 2.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from runtime.errors import TrainingError

# For each kernel: tokens in a program's tile, and in a step of its loop; warps; pipeline stages.
TUNING = {"output": (64, 32, 4, 3), "queries": (64, 32, 4, 3), "keys": (64, 64, 4, 2)}
TILES = (32, 64)


@triton.jit  # type: ignore[untyped-decorator]
def _block(
    token: tl.tensor,
    stop: tl.tensor,
    head: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where one head of these tokens is, and which of those places exist."""
    column = tl.arange(0, WIDTH)
    return (token * HEADS + head)[:, None] * DIM + column, (token < stop)[:, None] & (column < DIM)


@triton.jit  # type: ignore[untyped-decorator]
def _by_queries(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    upstream: tl.tensor,
    agreements: tl.tensor,
    query_grads: tl.tensor,
    segments: tl.tensor,
    tiles: tl.tensor,
    BACKWARD: tl.constexpr,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A tile of one head's queries meets its own segment, and then each ancestor."""
    tile, head = tiles + tl.program_id(0) // HEADS * 2, tl.program_id(0) % HEADS
    segment, first = tl.load(tile), tl.load(tile + 1)
    token, last = first + tl.arange(0, TILE), tl.load(segments + segment * 4 + 1)
    at, inside = _block(token, last, head, HEADS, DIM, WIDTH)
    query = tl.load(queries + at, mask=inside, other=0.0)
    result = tl.zeros([TILE, WIDTH], tl.float32)
    total = tl.zeros([TILE], tl.float32)
    if BACKWARD:
        peak = tl.load(log_sums + token * HEADS + head, mask=token < last, other=0.0)
        given = tl.load(upstream + at, mask=inside, other=0.0)
        output = tl.load(outputs + at, mask=inside, other=0.0)
        agreement = tl.sum(given.to(tl.float32) * output.to(tl.float32), 1)
        tl.store(agreements + token * HEADS + head, agreement, mask=token < last)
    else:
        peak = tl.full([TILE], -1e30, tl.float32)

    while segment >= 0:
        stop = tl.minimum(tl.load(segments + segment * 4 + 1), first + TILE)
        limit = tl.minimum(stop, token + 1)
        for begin in range(tl.load(segments + segment * 4), stop, STEP):
            seen = begin + tl.arange(0, STEP)
            kv_at, present = _block(seen, stop, head // (HEADS // KV_HEADS), KV_HEADS, DIM, WIDTH)
            key = tl.load(keys + kv_at, mask=present, other=0.0)
            value = tl.load(values + kv_at, mask=present, other=0.0)
            scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (SCALE * _LOG2_E)
            scores = tl.where(seen < limit[:, None], scores, float("-inf"))
            if BACKWARD:
                pull = tl.dot(given, tl.trans(value), input_precision="ieee") - agreement[:, None]
                pull *= tl.exp2(scores - peak[:, None])
                result = tl.dot(pull.to(key.dtype), key, result, input_precision="ieee")
            else:
                new_peak = tl.maximum(peak, tl.max(scores, 1))
                weights, decay = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
                total, peak = total * decay + tl.sum(weights, 1), new_peak
                result *= decay[:, None]
                result = tl.dot(weights.to(value.dtype), value, result, input_precision="ieee")
        segment = tl.load(segments + segment * 4 + 3)

    if BACKWARD:
        tl.store(query_grads + at, result * SCALE, mask=inside)
    else:
        tl.store(outputs + at, result / total[:, None], mask=inside)
        tl.store(log_sums + token * HEADS + head, peak + tl.log2(total), mask=token < last)


@triton.jit  # type: ignore[untyped-decorator]
def _by_keys(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_sums: tl.tensor,
    upstream: tl.tensor,
    agreements: tl.tensor,
    key_grads: tl.tensor,
    value_grads: tl.tensor,
    segments: tl.tensor,
    tiles: tl.tensor,
    SCALE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """A tile of one head's keys meets all queries that see it, which stand in one run."""
    tile, kv_head = tiles + tl.program_id(0) // KV_HEADS * 2, tl.program_id(0) % KV_HEADS
    segment, first = segments + tl.load(tile) * 4, tl.load(tile + 1)
    seen, end = first + tl.arange(0, TILE), tl.load(segment + 2)
    kv_at, present = _block(seen, tl.load(segment + 1), kv_head, KV_HEADS, DIM, WIDTH)
    key = tl.load(keys + kv_at, mask=present, other=0.0)
    value = tl.load(values + kv_at, mask=present, other=0.0)
    key_grad, value_grad = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
    ratio: tl.constexpr = HEADS // KV_HEADS
    for turn in range(0, tl.cdiv(end - first, STEP) * ratio, 1):
        token = first + turn // ratio * STEP + tl.arange(0, STEP)
        head = kv_head * ratio + turn % ratio
        at, inside = _block(token, end, head, HEADS, DIM, WIDTH)
        query = tl.load(queries + at, mask=inside, other=0.0)
        given = tl.load(upstream + at, mask=inside, other=0.0)
        log_sum = tl.load(log_sums + token * HEADS + head, mask=token < end, other=0.0)
        agreement = tl.load(agreements + token * HEADS + head, mask=token < end, other=0.0)
        scores = tl.dot(key, tl.trans(query), input_precision="ieee") * (SCALE * _LOG2_E)
        weights = tl.where(seen[:, None] <= token, tl.exp2(scores - log_sum), 0.0)
        value_grad = tl.dot(weights.to(given.dtype), given, value_grad, input_precision="ieee")
        pull = weights * (tl.dot(value, tl.trans(given), input_precision="ieee") - agreement)
        key_grad = tl.dot(pull.to(query.dtype), query, key_grad, input_precision="ieee")
    tl.store(key_grads + kv_at, key_grad * SCALE, mask=present)
    tl.store(value_grads + kv_at, value_grad, mask=present)


_LOG2_E = tl.constexpr(math.log2(math.e))


class TreeKernels(torch.autograd.Function):
    """Takes [tokens, heads, dim], the `segments`, and their tiles for each size in `TILES`."""

    @staticmethod
    def forward(
        context: Any,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        segments: Tensor,
        tiles: dict[int, Tensor],
    ) -> Tensor:
        inputs = [x.contiguous() for x in (queries, keys, values)]
        outputs = torch.empty_like(inputs[0])
        log_sums = queries.new_empty(queries.shape[:2], dtype=torch.float32)
        context.save_for_backward(*inputs, outputs, log_sums)
        context.tables = segments, tiles
        arguments = *inputs, outputs, log_sums, None, None, None
        _launch("output", arguments, *context.tables, BACKWARD=False)
        return outputs

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, outputs, log_sums = context.saved_tensors
        grads = [torch.empty_like(x) for x in inputs]
        given = log_sums, upstream.contiguous(), torch.empty_like(log_sums)
        _launch("queries", (*inputs, outputs, *given, grads[0]), *context.tables, BACKWARD=True)
        _launch("keys", (*inputs, *given, *grads[1:]), *context.tables)
        return *grads, None, None


def _launch(
    name: str, tensors: tuple[Any, ...], segments: Tensor, tiles: dict[int, Tensor], **flags: bool
) -> None:
    (_, heads, dim), kv_heads = tensors[0].shape, tensors[1].shape[1]
    if tensors[0].numel() >= 2**31:
        raise TrainingError(f"a micro-batch of {len(tensors[0])} tokens is too long to index")
    width = max(16, triton.next_power_of_2(dim))
    # The tuned tiles need a data-centre GPU's shared memory, in bfloat16 with heads of 128.
    is_tuned = width * tensors[0].element_size() <= 256 and _is_roomy(segments.device)
    tile, step, warps, stages = TUNING[name] if is_tuned else (32, 32, 4, 1)
    kernel, each = (_by_keys, kv_heads) if name == "keys" else (_by_queries, heads)
    kernel[(len(tiles[tile]) * each,)](
        *tensors,
        segments,
        tiles[tile],
        **flags,
        SCALE=dim**-0.5,
        HEADS=heads,
        KV_HEADS=kv_heads,
        DIM=dim,
        WIDTH=width,
        TILE=tile,
        STEP=step,
        num_warps=warps,
        num_stages=stages,
        enable_fp_fusion=True,
    )


@functools.cache
def _is_roomy(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    return torch.cuda.get_device_capability(device) in ((8, 0), (9, 0), (10, 0))
