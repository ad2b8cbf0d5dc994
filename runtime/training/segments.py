"""Describes a packed row to the attention kernels.

A segment is a run of tokens with no fork in it: a prompt, or a sample. Its tokens see each other
causally, and the whole of each of its ancestors.
"""

import numpy as np

from runtime.training.packing import Indices


def find_segments(ends: Indices) -> Indices:
    """[segments, 4]: first token, one past the last, one past the last that sees it, and parent."""
    starts = np.flatnonzero(np.diff(ends, prepend=-1))
    parents, path = [], [-1]
    for segment, start in enumerate(starts):
        while path[-1] >= 0 and ends[starts[path[-1]]] <= start:
            path.pop()
        parents.append(path[-1])
        path.append(segment)
    return np.stack([starts, np.append(starts[1:], len(ends)), ends[starts], parents], axis=1)


def cut_tiles(segments: Indices, size: int) -> Indices:
    """[tiles, 2]: segment, and first token. Those that most tokens see take longest, and lead."""
    firsts = np.concatenate([np.arange(start, stop, size) for start, stop in segments[:, :2]])
    owners = segments[:, 0].searchsorted(firsts, side="right") - 1
    order = np.argsort(firsts - segments[owners, 2])
    return np.stack([owners[order], firsts[order]], axis=1)
