"""Calls a user's function without trusting it to return."""

import asyncio
import ctypes
import inspect
import math
import sysconfig
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass
from functools import cache
from numbers import Real
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from runtime.errors import describe
from runtime.trajectory import Score

# A call that was given up is looked at this often, and is spinning if it used that share of a core.
_WATCH_SECONDS, _SPINNING = 10.0, 0.005
_raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc


@dataclass(frozen=True)
class Failure:
    """Why there is no result. An exception would keep its arguments alive in its traceback."""

    reason: str
    causes: str = ""
    """The messages of an exception, and of all that led to it."""


async def call_apart(
    function: Callable[[Any], object], argument: object, *, own_loop: bool = False
) -> object:
    """Returns the function's result, or a `Failure`. Cancelling this cancels an async one.

    Async functions may block too, so they run on a loop that they share, and so may share a
    client, or with `own_loop` alone.
    """
    outcome: Future[object] = Future()

    def call() -> None:
        try:
            with _ended_if_it_spins_on(outcome):
                result = function(argument)
                if inspect.isawaitable(result) and own_loop:
                    result = asyncio.run(_await(result, outcome))
            if inspect.isawaitable(result):
                waiting = _await(result, outcome)
                result = asyncio.run_coroutine_threadsafe(waiting, _shared_loop()).result()
        except BaseException as error:
            result = _raised(error)
        with suppress(InvalidStateError):  # The caller gave up first.
            outcome.set_result(result)

    _shared_loop()
    if own_loop:  # Nor does it find what an earlier call left in a thread's local storage.
        threading.Thread(target=call, daemon=True).start()
    else:
        _THREADS.run(call)
    return await asyncio.wrap_future(outcome)


@contextmanager
def _ended_if_it_spins_on(outcome: Future[object]) -> Iterator[None]:
    """Raises `SystemExit` in this thread, or loops that never end would come to own the GIL.

    A call that only waits is left alone: it might be taking a lock, and would never release it.
    """
    thread, lock, is_inside = threading.get_ident(), threading.Lock(), True

    def watch() -> None:
        used = math.inf
        while True:
            with lock:  # By now the thread may have ended, or be serving another call.
                if not is_inside:
                    return
                before, used = used, time.clock_gettime(time.pthread_getcpuclockid(thread))
                if used - before > _SPINNING * _WATCH_SECONDS:
                    _raise_in(ctypes.c_ulong(thread), ctypes.py_object(SystemExit))
            time.sleep(_WATCH_SECONDS)

    def start_watching(_: object) -> None:
        if is_inside:
            threading.Thread(target=watch, daemon=True).start()

    outcome.add_done_callback(start_watching)
    try:
        yield
    finally:
        with lock:
            is_inside = False


class _Threads:
    """No call waits for another: one that hangs keeps its thread, and a new one is started.

    An executor would not do, because Python joins its threads on exit.
    """

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._idle = threading.Semaphore(0)

    def run(self, call: Callable[[], None]) -> None:
        if not self._idle.acquire(blocking=False):
            threading.Thread(target=self._work, daemon=True).start()
        self._calls.put(call)

    def _work(self) -> None:
        while True:
            Context().run(self._calls.get())
            self._idle.release()


_THREADS = _Threads()


async def _await(result: Awaitable[object], outcome: Future[object]) -> object:
    loop, task = asyncio.get_running_loop(), asyncio.current_task()

    def cancel(_: object) -> None:
        with suppress(RuntimeError):  # Its loop has ended.
            assert task
            loop.call_soon_threadsafe(task.cancel)

    outcome.add_done_callback(cancel)
    try:
        return await result
    except BaseException as error:  # Even `sys.exit` must not end a loop that calls share.
        return _raised(error)


@cache
def _shared_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="user-code", daemon=True).start()
    return loop


def as_number(result: object) -> Score:
    if isinstance(result, Failure):
        return Score(None, result.reason)
    if isinstance(result, Real | np.bool_) and math.isfinite(result):
        return Score(float(result))
    return Score(None, f"the function returned {result!r:.80}, not a finite number")


def _raised(error: BaseException) -> Failure:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    own = [f" at {Path(f.filename).name}:{f.lineno}" for f in frames if not _is_library(f.filename)]
    return Failure(
        f"the function raised {describe(error)}{''.join(own[-1:])}",
        "".join(traceback.format_exception(error, limit=0)),
    )


def _is_library(file: str) -> bool:
    return file.startswith(
        ("<frozen ", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    )
