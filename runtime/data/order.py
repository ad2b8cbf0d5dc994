"""Which row a step draws, and each sample's seed. Both depend on the run's seed alone."""

import functools
import itertools
from collections.abc import Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_SHUFFLE, _TRAINING, _EVALUATION = range(3)


class Draw(NamedTuple):
    epoch: int
    row: int
    again: int = 0
    """How many rows came before it at its position. Each round has an order of its own."""


def draw(seed: int, rows: int, position: int, again: int = 0) -> Draw:
    """Returns what stands at a position of the endless, reshuffled order."""
    epoch, place = divmod(position, rows)
    return Draw(epoch, int(_shuffled(seed, rows, epoch, again)[place]), again)


def draws(seed: int, rows: int, position: int, skipped: Container[int]) -> Iterator[Draw]:
    """Yields the position's row, and then its replacements."""
    every = (draw(seed, rows, position, again) for again in itertools.count())
    return (drawn for drawn in every if drawn.row not in skipped)


def possible_rows(
    seed: int, rows: int, positions: Iterable[int], skipped: Container[int], replacements: int
) -> set[int]:
    """All that the positions can draw, if each is replaced that often."""
    each = (draws(seed, rows, position, skipped) for position in positions)
    return {drawn.row for own in each for drawn in itertools.islice(own, replacements + 1)}


def sample_seeds(
    seed: int, epoch: int | None, prompt: int, count: int, again: int = 0
) -> tuple[int, ...]:
    """Evaluations have no epoch: each reuses the same streams, so their results are paired."""
    key = (_EVALUATION, 0, prompt) if epoch is None else (_TRAINING, epoch, prompt)
    return tuple(_stream(seed, key, again).generate_state(count, np.uint64).tolist())


@functools.lru_cache(maxsize=16)
def _shuffled(seed: int, rows: int, epoch: int, again: int) -> NDArray[np.int64]:
    return np.random.default_rng(_stream(seed, (_SHUFFLE, epoch), again)).permutation(rows)


def _stream(seed: int, key: tuple[int, ...], again: int) -> np.random.SeedSequence:
    return np.random.SeedSequence(seed, spawn_key=(*key, again) if again else key)
