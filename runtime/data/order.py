"""Which row a step draws, and each sample's seed. Both depend on the run's seed alone."""

import functools

import numpy as np
from numpy.typing import NDArray

_SHUFFLE, _TRAINING, _EVALUATION = range(3)


def draw(seed: int, rows: int, position: int) -> tuple[int, int]:
    """Returns the epoch and the row at a position of the endless, reshuffled order."""
    epoch, place = divmod(position, rows)
    return epoch, int(_shuffled(seed, rows, epoch)[place])


def sample_seeds(seed: int, epoch: int | None, prompt: int, count: int) -> tuple[int, ...]:
    """Evaluations have no epoch: each reuses the same streams, so their results are paired."""
    key = (_EVALUATION, 0, prompt) if epoch is None else (_TRAINING, epoch, prompt)
    stream = np.random.SeedSequence(seed, spawn_key=key)
    return tuple(stream.generate_state(count, np.uint64).tolist())


@functools.lru_cache(maxsize=2)
def _shuffled(seed: int, rows: int, epoch: int) -> NDArray[np.int64]:
    stream = np.random.SeedSequence(seed, spawn_key=(_SHUFFLE, epoch))
    return np.random.default_rng(stream).permutation(rows)
