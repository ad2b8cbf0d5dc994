"""Without a GPU, run it with TRITON_INTERPRET=1, which Triton reads when it is imported."""

import numpy as np
import torch

from runtime.engines.embedded import kernel as decoding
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


torch.manual_seed(0)
if DEVICE == "cpu":
    # Triton 3.6's interpreter cannot turn a tensor into a loop bound under NumPy 2.5.
    decoding.range = training.range = lambda *bounds: range(
        *(bound.handle.data.item() if hasattr(bound, "handle") else bound for bound in bounds)
    )
    decoding._MOST_PARTS = 2
else:
    check_decoding(torch.bfloat16)
    check_training(torch.bfloat16, 11, 128)
check_decoding(torch.float32)
check_training(torch.float32, 1, 24)
