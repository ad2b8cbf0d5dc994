"""Rewards by a user's Python function."""

import asyncio
from collections.abc import Callable, Sequence

from runtime.rewards.base import Sample
from runtime.trajectory import Score
from runtime.user_calls import as_number, call_apart


class FunctionReward:
    def __init__(self, function: Callable[[Sample], object], *, timeout: float, calls: int) -> None:
        self._function, self._timeout = function, timeout
        self._slots = asyncio.Semaphore(calls)

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        return await asyncio.gather(*map(self._score, samples))

    async def _score(self, sample: Sample) -> Score:
        try:
            async with self._slots, asyncio.timeout(self._timeout):
                return as_number(await call_apart(self._function, sample))
        except TimeoutError:
            return Score(None, f"the function did not return within {self._timeout:g} s")
