"""Rewards a completion whose final answer equals the row's, as math-verify judges it.

An answer such as 9^9^9^9 would hold the interpreter for good, and math-verify can interrupt it
only on a main thread. So it works in child processes, which run this file.
"""

import asyncio
import json
import re
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

from runtime.errors import DataError
from runtime.rewards.base import Sample
from runtime.rewards.exact_match import answer_of
from runtime.trajectory import Score


class MathReward:
    def __init__(self, workers: int, timeout: float) -> None:
        self._timeout, self._turns = timeout, asyncio.Semaphore(workers)
        self._idle: list[subprocess.Popen[str]] = []

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        return await asyncio.gather(*map(self._score, samples))

    async def _score(self, sample: Sample) -> Score:
        try:
            answer = answer_of(sample.row)
        except DataError as error:
            return Score(None, str(error))
        if sample.truncated:
            return Score(0.0)
        async with self._turns:
            worker, verdict = self._idle.pop() if self._idle else _start(), ""
            try:
                with suppress(TimeoutError, BrokenPipeError):
                    asked = asyncio.to_thread(_ask, worker, answer, sample.completion or "")
                    verdict = await asyncio.wait_for(asked, self._timeout)
            finally:
                self._idle.append(worker) if verdict else worker.kill()
        if not verdict:
            return Score(None, f"math-verify died, or did not answer in {self._timeout:g} s")
        if (is_equal := json.loads(verdict)) is None:
            return Score(None, f"math-verify cannot read the answer {answer!r:.80}")
        return Score(float(is_equal))


def _start() -> subprocess.Popen[str]:
    """It ends when its input does, which is when this process does."""
    command = [sys.executable, "-m", __name__]
    pipe, silent = subprocess.PIPE, subprocess.DEVNULL
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=silent, text=True)


def _ask(worker: subprocess.Popen[str], answer: str, completion: str) -> str:
    assert worker.stdin and worker.stdout
    print(json.dumps([answer, completion]), file=worker.stdin, flush=True)
    return worker.stdout.readline()


def _serve() -> None:
    from math_verify import parse, verify

    for answer, completion in map(json.loads, sys.stdin):
        final = answer.rpartition("####")[2].strip()  # GSM8K's answers show their working.
        final = re.sub(r"(?<=\d)\s(?=\d{3}\b)", "", final)  # LaTeX would read 1 000 as a product.
        latex = final if "$" in final or "\\boxed" in final else f"${final}$"
        wanted = parse(latex, fallback_mode="no_fallback")
        print(json.dumps(verify(wanted, parse(completion)) if wanted else None), flush=True)


if __name__ == "__main__":
    _serve()
