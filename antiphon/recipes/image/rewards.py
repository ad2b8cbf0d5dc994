"""The `image` recipe's reward, and a judge that training never sees."""

from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from antiphon import Sample


@cache
def _table(name: str) -> NDArray[np.float64]:
    return np.loadtxt(Path(__file__).with_name(name), delimiter=",")


def _grey(sample: Sample) -> NDArray[np.float64]:
    """The 64 pixels, from -1 to 1."""
    return np.ravel(sample.frames()[0].mean(axis=-1) / 127.5 - 1)


def classifier(sample: Sample) -> float:
    """A linear classifier's probability of the digit that was asked for."""
    odds = np.exp(_table("classifier.csv") @ np.append(_grey(sample), 1))
    return float(odds[sample.row["digit"]] / odds.sum())


def judge(sample: Sample) -> float:
    """1 if at least two of the three nearest handwritten digits are the one asked for."""
    digits = _table("digits.csv.gz")
    distances = np.square(digits[:, :64] - 8 * (_grey(sample) + 1)).sum(axis=1)
    return float((digits[np.argsort(distances)[:3], 64] == sample.row["digit"]).sum() >= 2)
