"""The functions of `layer` as GPU kernels, which round where torch's and the trainer's do."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from runtime.engines.embedded.layer import Layer
from runtime.engines.embedded.overlap import options, start_next, wait

# A program's outputs, and the inputs that it takes at a time.
_OUTPUTS, _STEP = 64, 128
_MOST_ROWS, _MOST_PARTS = 128, 8


@triton.jit(do_not_specialize=["count"])  # type: ignore[untyped-decorator]
def _project(
    rows: tl.tensor,
    weight: tl.tensor,
    parts: tl.tensor,
    count: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    STEP: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A program takes some outputs of every row, summed over one span of the inputs."""
    row, output = tl.arange(0, ROWS), tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    first = tl.program_id(1) * span
    end = tl.minimum(first + span, inputs)
    weight += tl.minimum(output, outputs - 1) * inputs
    rows += tl.minimum(row, count - 1) * inputs
    wait(OVERLAPS)
    total = tl.zeros([OUTPUTS, ROWS], tl.float32)
    for step in range(0, tl.cdiv(end - first, STEP), 1):
        at = first + step * STEP + tl.arange(0, STEP)
        left = tl.load(weight[:, None] + at, mask=at < end, other=0.0)
        right = tl.load(rows[:, None] + at, mask=at < end, other=0.0)
        total = tl.dot(left, tl.trans(right), total, input_precision="ieee")
    start_next(OVERLAPS)
    parts += (tl.program_id(1) * count + row) * outputs + output[:, None]
    tl.store(parts, total, mask=(row < count) & (output < outputs)[:, None])


@triton.jit  # type: ignore[untyped-decorator]
def _summed(
    parts: tl.tensor,
    inside: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """Of this program's row. The grid's first axis has a program for each."""
    parts += tl.program_id(0).to(tl.int64) * WIDTH
    total = tl.load(parts, mask=inside, other=0.0).to(tl.float32)
    for part in tl.static_range(1, PARTS):
        total += tl.load(parts + part * tl.num_programs(0) * WIDTH, mask=inside, other=0.0)
    return total.to(DTYPE).to(tl.float32)


@triton.jit  # type: ignore[untyped-decorator]
def _add_and_norm(
    stream: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    start_next(OVERLAPS)
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    scale = tl.load(weight + column, mask=inside)
    wait(OVERLAPS)
    state = tl.load(stream + at, mask=inside, other=0.0)
    state += _summed(update + column, inside, PARTS, WIDTH, scale.dtype)
    tl.store(stream + at, state, mask=inside)
    tl.store(normed + at, state * tl.rsqrt(tl.sum(state * state) / WIDTH + eps) * scale, inside)


@triton.jit  # type: ignore[untyped-decorator]
def _cache(
    qkv: tl.tensor,
    query_norm: tl.tensor,
    key_norm: tl.tensor,
    slots: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    eps: tl.tensor,
    PARTS: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    TOGETHER: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A program takes a few heads of one kind, each as the two halves that rotation pairs."""
    row, first, column = tl.program_id(0), tl.program_id(1) * TOGETHER, tl.arange(0, BLOCK)
    at, inside = (first + tl.arange(0, TOGETHER))[:, None] * 2 * HALF + column, column < HALF
    width: tl.constexpr = (HEADS + 2 * KV_HEADS) * 2 * HALF
    dtype: tl.constexpr = keys.dtype.element_ty
    wait(OVERLAPS)
    start_next(OVERLAPS)  # Only now, since attention reads its tables before it waits.
    low = _summed(qkv + at, inside, PARTS, width, dtype)
    high = _summed(qkv + at + HALF, inside, PARTS, width, dtype)
    turn_cos = tl.load(cos + row * HALF + column, mask=inside)
    turn_sin = tl.load(sin + row * HALF + column, mask=inside)
    slot = tl.load(slots + row) * KV_HEADS - HEADS
    if first >= HEADS + KV_HEADS:
        target = values + (slot - KV_HEADS) * 2 * HALF
    else:
        target = queries + row * HEADS * 2 * HALF if first < HEADS else keys + slot * 2 * HALF
        if query_norm is not None:
            scale = (query_norm if first < HEADS else key_norm) + column
            inverse = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
            low = (low * inverse * tl.load(scale, mask=inside)).to(dtype).to(tl.float32)
            high = (high * inverse * tl.load(scale + HALF, mask=inside)).to(dtype).to(tl.float32)
        low, high = low * turn_cos - high * turn_sin, high * turn_cos + low * turn_sin
    tl.store(target + at, low, mask=inside)
    tl.store(target + at + HALF, high, mask=inside)


@triton.jit  # type: ignore[untyped-decorator]
def _gate(
    gate_up: tl.tensor,
    inner: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    start_next(OVERLAPS)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    wait(OVERLAPS)
    gates = _summed(gate_up + column, column < WIDTH, PARTS, 2 * WIDTH, inner.dtype.element_ty)
    ups = _summed(
        gate_up + WIDTH + column, column < WIDTH, PARTS, 2 * WIDTH, inner.dtype.element_ty
    )
    at = tl.program_id(0) * WIDTH + column
    tl.store(inner + at, gates * tl.sigmoid(gates) * ups, mask=column < WIDTH)


def project(rows: Tensor, weight: Tensor) -> Tensor:
    """Where the outputs are too few to fill the GPU, each long sum is taken in parts."""
    outputs, inputs = weight.shape
    programs = triton.cdiv(outputs, _OUTPUTS)
    wanted = min(_room_for_programs(weight.device, weight.dtype) // programs, _MOST_PARTS)
    if len(rows) > _MOST_ROWS or wanted < 2:
        return F.linear(rows, weight)[None]
    span = triton.cdiv(inputs, wanted * _STEP) * _STEP
    parts = rows.new_empty((triton.cdiv(inputs, span), len(rows), outputs), dtype=torch.float32)
    _project[(programs, len(parts))](
        *(rows, weight, parts, len(rows), outputs, inputs, span),
        *(max(16, triton.next_power_of_2(len(rows))), _OUTPUTS, _STEP),
        num_stages=4,
        **options(rows.device),
    )
    return parts


@functools.cache
def _room_for_programs(device: torch.device, dtype: torch.dtype) -> int:
    """Those of `_project` that run at once. Its tiles are cut to Hopper's shared memory."""
    gpu = torch.cuda.get_device_properties(device)
    return int(gpu.multi_processor_count) if gpu.major == 9 and dtype.itemsize == 2 else 0


def add_and_norm(stream: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
    normed, width = torch.empty_like(stream, dtype=weight.dtype), len(weight)
    block = triton.next_power_of_2(width)
    _add_and_norm[(len(stream),)](
        *(stream, update, weight, normed, eps, len(update), width, block),
        # A warp too many would repeat another's columns, and might read them once they are stored.
        num_warps=min(triton.cdiv(block, 32), 8),
        **options(stream.device),
    )
    return normed


def cache(qkv: Tensor, layer: Layer, slots: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    (parts, rows, width), (_, kv_heads, dim) = qkv.shape, layer.keys.shape
    heads, together = width // dim - 2 * kv_heads, min(kv_heads & -kv_heads, 8)
    queries = layer.keys.new_empty((rows, heads, dim))
    _cache[(rows, width // dim // together)](
        *(qkv, layer.weights.get("query_norm"), layer.weights.get("key_norm"), slots, cos, sin),
        *(queries, layer.keys, layer.values, eps),
        *(parts, heads, kv_heads, together, dim // 2, triton.next_power_of_2(dim // 2)),
        **options(qkv.device),
    )
    return queries


def gate(gate_up: Tensor, dtype: torch.dtype) -> Tensor:
    parts, rows, width = gate_up.shape
    inner, block = gate_up.new_empty((rows, width // 2), dtype=dtype), 1024
    _gate[(rows, triton.cdiv(width // 2, block))](
        gate_up, inner, parts, width // 2, block, **options(inner.device)
    )
    return inner
