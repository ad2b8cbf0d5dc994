"""Run with TRITON_INTERPRET=1, which Triton reads when it is imported."""

import numpy as np
import torch

from runtime.engines.embedded import kernel
from runtime.engines.embedded.attention import Spans, attention, find_tiles, merge

# Triton 3.6's interpreter cannot turn a tensor into a loop bound under NumPy 2.5.
kernel.range = lambda start, stop, step: range(start, stop.handle.data.item(), step)

torch.manual_seed(0)
starts = np.array([[1, 80], [1, 120], [1, 160], [0, 200], [0, 200], [0, 200], [0, 0]])
lengths = np.array([[70, 1], [70, 40], [70, 33], [0, 1], [0, 2], [0, 3], [0, 1]])
tiles = np.pad(find_tiles(starts, 2), ((0, 2), (0, 0)))
tables = [torch.tensor(table) for table in (starts, lengths, tiles)]
queries, keys, values = torch.randn(7, 6, 24), torch.randn(210, 2, 24), torch.randn(210, 2, 24)
torch.testing.assert_close(
    merge(*kernel.attend_tiles(queries, keys, values, *tables, 2)),
    merge(*attention(Spans(*tables, 2))(queries, keys, values)),
)
