"""The delay pattern: frame t of codebook c sits in row t + c, so F frames take F + Q - 1 rows."""

import numpy as np

from runtime.trajectory import Ids


def delay(frames: Ids, begin: int, end: int) -> Ids:
    """Staggers [F, Q] frames. Each codebook has `begin` before its codes and `end` after them."""
    codebooks = frames.shape[1]
    columns = [
        np.pad(frames[:, c], (c, codebooks - 1 - c), constant_values=(begin, end))
        for c in range(codebooks)
    ]
    return np.stack(columns, axis=1)


def undelay(rows: Ids) -> Ids:
    """Returns the complete frames of [L, Q] rows; there are none while L < Q."""
    length, codebooks = rows.shape
    count = max(length - codebooks + 1, 0)
    return np.stack([rows[c : c + count, c] for c in range(codebooks)], axis=1)
