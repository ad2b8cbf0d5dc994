"""Rewards a completion that is the row's answer and nothing else."""

import math
from collections.abc import Sequence

import numpy as np

from runtime.errors import DataError
from runtime.rewards.base import Sample
from runtime.trajectory import Row, Score


def answer_of(row: Row) -> str:
    answer = row.get("answer")
    if isinstance(answer, float) and math.isfinite(answer):
        # A column with a gap turns whole numbers into floats, and Python would write 1e-05.
        return np.format_float_positional(answer, trim="-")
    if not isinstance(answer, str | int) or not str(answer).strip():
        raise DataError(
            f"the reward needs a text or a number in the column 'answer', not {answer!r}"
        )
    return str(answer).strip()


class ExactMatchReward:
    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        return [_score(sample) for sample in samples]


def _score(sample: Sample) -> Score:
    try:
        answer = answer_of(sample.row)
    except DataError as error:
        return Score(None, str(error))
    return Score(float(not sample.truncated and (sample.completion or "").strip() == answer))
