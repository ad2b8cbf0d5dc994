"""Without a GPU, run it with TRITON_INTERPRET=1, which Triton reads when it is imported."""

import numpy as np
import torch

from runtime.engines.embedded import kernel as decoding
from runtime.engines.embedded import layer, layer_kernels
from runtime.engines.embedded.attention import Spans, attention, find_tiles
from runtime.training import kernel as training
from runtime.training.segments import cut_tiles, find_segments

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def assert_close(ours, expected, dtype):
    error = (ours.cpu().float() - expected).norm() / expected.norm()
    assert error < (1e-5 if dtype == torch.float32 else 1e-2), error


def check_decoding(dtype):
    starts = np.array([[64, 192], [64, 256], [64, 384], [0, 448], [0, 448], [0, 448], [0, 0]])
    lengths = np.array([[70, 1], [70, 100], [70, 33], [0, 1], [0, 2], [0, 3], [0, 1]])
    tiles = np.pad(find_tiles(starts, 2), ((0, 2), (0, 0)))
    *tables, pages = map(torch.tensor, (starts, lengths, tiles, np.int32([0, 5, 2, 7, 6, 1, 3, 4])))
    inputs = torch.randn(7, 6, 24), torch.randn(512, 2, 24), torch.randn(512, 2, 24)
    spans = Spans(*(table.to(DEVICE) for table in tables), 2, pages.to(DEVICE))
    ours = decoding.attend_tiles(spans, *(x.to(DEVICE, dtype) for x in inputs))
    assert_close(ours, attention(Spans(*tables, 2, pages))(*inputs), dtype)


def check_layer(dtype, rows, hidden, heads, kv_heads, dim, *, qk_norm):
    shapes = {"qkv": ((heads + 2 * kv_heads) * dim, hidden), "out": (hidden, heads * dim)}
    shapes |= {"gate_up": (6 * hidden, hidden), "down": (hidden, 3 * hidden), "norm": (hidden,)}
    shapes |= {"query_norm": (dim,), "key_norm": (dim,)} if qk_norm else {}
    drawn = {
        role: torch.randn(shape) / shape[1:].numel() ** 0.5
        for role, shape in zip(shapes, map(torch.Size, shapes.values()), strict=True)
    }
    inputs, angles = torch.randn(rows, hidden), torch.randn(rows, 1, dim // 2)
    slots = torch.randperm(2 * rows)[:rows]

    def run(steps, device, dtype):
        weights = {role: weight.to(device, dtype) for role, weight in drawn.items()}
        caches = torch.zeros(2, 2 * rows, kv_heads, dim).to(device, dtype)
        stream, held = inputs.to(device, copy=True), layer.Layer(weights, *caches)
        normed = steps.add_and_norm(stream, inputs.to(device, dtype)[None], weights["norm"], 1e-2)
        where = (x.to(device) for x in (slots, angles.cos(), angles.sin()))
        queries = steps.cache(steps.project(normed, weights["qkv"]), held, *where, 1e-2)
        update = steps.project(queries.flatten(1), weights["out"])
        normed = steps.add_and_norm(stream, update, weights["norm"], 1e-2)
        inner = steps.gate(steps.project(normed, weights["gate_up"]), dtype)
        return stream, queries, *caches, inner, steps.project(inner, weights["down"]).sum(dim=0)

    ours, expected = run(layer_kernels, DEVICE, dtype), run(layer, "cpu", torch.float32)
    for pair in zip(ours, expected, strict=True):
        assert_close(*pair, dtype)


def check_training(dtype, scale, dim):
    """A prompt, a sample that forks, another sample, and a second tree of one token."""
    sizes = np.array([40, 3, 35, 1, 20]) * scale
    stops = sizes.cumsum()
    ends = np.append(np.repeat(stops[[4, 3, 2, 3, 4]], sizes), stops[-1] + 1)
    places, segments = torch.arange(len(ends)), find_segments(ends)
    inputs = [torch.randn(len(ends), heads, dim, requires_grad=True) for heads in (4, 2, 2)]
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in inputs),
        (places <= places[:, None]) & (places[:, None] < torch.tensor(ends)),
        enable_gqa=True,
    ).transpose(0, 1)

    def table(array):
        return torch.tensor(array, dtype=torch.int32, device=DEVICE).contiguous()

    tiles = {size: table(cut_tiles(segments, size)) for size in training.TILES}
    placed = (x.to(DEVICE, dtype) for x in inputs)
    ours = training.TreeKernels.apply(*placed, table(segments), tiles)
    assert_close(ours, expected, dtype)
    upstream = torch.randn_like(expected)
    grads = (torch.autograd.grad(y, inputs, upstream.to(y)) for y in (ours, expected))
    for pair in zip(*grads, strict=True):
        assert_close(*pair, dtype)


def check_in_bfloat16():
    check_decoding(torch.bfloat16)
    check_layer(torch.bfloat16, 20, 576, 9, 3, 64, qk_norm=True)
    check_layer(torch.bfloat16, 128, 2560, 32, 8, 128, qk_norm=False)
    check_training(torch.bfloat16, 11, 128)


if __name__ == "__main__":
    torch.manual_seed(0)
    if DEVICE == "cpu":
        decoding._MOST_PARTS = 2
        layer_kernels._STEP, layer_kernels._room_for_programs = 32, lambda *_: 6
    else:
        check_in_bfloat16()
    check_decoding(torch.float32)
    check_layer(torch.float32, 3, 80, 4, 2, 24, qk_norm=True)
    check_layer(torch.float32, 18, 48, 3, 3, 16, qk_norm=False)
    check_training(torch.float32, 1, 24)
