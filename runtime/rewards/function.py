"""Rewards by a user's Python function, which is never trusted to return."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import cache
from numbers import Real
from pathlib import Path
from types import ModuleType

import numpy as np

from runtime.errors import RewardError
from runtime.rewards.base import Sample
from runtime.trajectory import Score

Function = Callable[[Sample], object]


def load_function(reference: str) -> Function:
    """Imports "package.module:name" or "path/to/file.py:name"."""
    source, _, name = reference.rpartition(":")
    try:
        function: Function = getattr(_import(source), name)
    except (Exception, SystemExit) as error:
        raise RewardError(f"cannot load the reward '{reference}': {_describe(error)}") from None
    try:
        inspect.signature(function).bind(None)
    except (TypeError, ValueError) as error:
        raise RewardError(
            f"the reward '{reference}' must be a function of one sample: {error}"
        ) from None
    return function


def source_file(reference: str) -> Path | None:
    """The file that a loadable reference names. A built-in module has none."""
    file = getattr(_import(reference.rpartition(":")[0]), "__file__", None)
    return Path(file) if file else None


def _import(source: str) -> ModuleType:
    if source.endswith(".py"):
        return _import_file(Path(source).expanduser().resolve())
    return importlib.import_module(source)


@cache
def _import_file(path: Path) -> ModuleType:
    # The prefix keeps a file called `math.py` from replacing the module of that name.
    spec = importlib.util.spec_from_file_location(f"antiphon_reward_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


class FunctionReward:
    """Each call gets a daemon thread: one that hangs is abandoned, and the process can still exit.

    An executor would not do, because Python joins its threads on exit.
    """

    def __init__(self, function: Function, *, timeout: float, calls: int) -> None:
        self._function = function
        self._timeout = timeout
        self._slots = asyncio.Semaphore(calls)
        self._loop = _side_loop()

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        return await asyncio.gather(*map(self._score, samples))

    async def _score(self, sample: Sample) -> Score:
        async with self._slots:
            verdict: Future[Score] = Future()
            threading.Thread(target=self._call, args=(sample, verdict), daemon=True).start()
            try:
                return await asyncio.wait_for(asyncio.wrap_future(verdict), self._timeout)
            except TimeoutError:
                return Score(None, f"the function did not return within {self._timeout:g} s")

    def _call(self, sample: Sample, verdict: Future[Score]) -> None:
        try:
            value = self._function(sample)
            if inspect.isawaitable(value):
                task = asyncio.run_coroutine_threadsafe(_await(value), self._loop)
                verdict.add_done_callback(lambda _: task.cancel())
                score = task.result()
            else:
                score = _to_score(value)
        except BaseException as error:
            score = _raised(error)
        with suppress(InvalidStateError):  # The caller gave up first.
            verdict.set_result(score)


async def _await(value: Awaitable[object]) -> Score:
    try:
        return _to_score(await value)
    except BaseException as error:  # Even `sys.exit` must not end the loop that all calls share.
        return _raised(error)


@cache
def _side_loop() -> asyncio.AbstractEventLoop:
    """Async functions may block too, so they run here. They share it, and so may share a client."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="async-rewards", daemon=True).start()
    return loop


def _to_score(value: object) -> Score:
    if isinstance(value, Real | np.bool_) and math.isfinite(value):
        return Score(float(value))
    return Score(None, f"the function returned {value!r:.80}, not a finite number")


def _raised(error: BaseException) -> Score:
    return Score(None, f"the function raised {_describe(error)}")


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
