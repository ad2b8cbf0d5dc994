"""Loads a user's function or class, and calls it without trusting it to return."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import sys
import sysconfig
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import contextmanager, suppress
from contextvars import Context
from dataclasses import dataclass
from functools import cache
from numbers import Real
from pathlib import Path
from queue import SimpleQueue
from types import ModuleType
from typing import Any

import numpy as np

from runtime.errors import SettingsError
from runtime.imports import naming_extras, without_collections
from runtime.storage.checksums import fingerprint
from runtime.trajectory import Score


@dataclass(frozen=True)
class Failure:
    """Why there is no result. An exception would keep its arguments alive in its traceback."""

    reason: str
    causes: str = ""
    """The messages of an exception, and of all that led to it."""


def load_function(reference: str, role: str, *parameters: str) -> Callable[..., Any]:
    """Imports "package.module:name" or "path/to/file.py:name"."""
    with _loading(f"the {role} '{reference}'"):
        function: Callable[..., Any] = getattr(_import(reference), reference.rpartition(":")[2])
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        raise SettingsError(
            f"the {role} '{reference}' must take ({', '.join(parameters)}): {error}"
        ) from None
    return function


def source_file(reference: str) -> Path | None:
    """The file that a reference names. A built-in module has none."""
    with _loading(f"'{reference}'"):
        file = getattr(_import(reference), "__file__", None)
    return Path(file) if file else None


def fingerprint_code(reference: str) -> str:
    """Covers its name and its file, and not what that file imports."""
    file = source_file(reference)
    return f"{reference.rpartition(':')[2]} {fingerprint(file) if file else ''}"


def require_unedited(code: Mapping[str, str]) -> None:
    """Takes fingerprints by reference. A process that replaces a dead one reads the files anew."""
    for reference, expected in code.items():
        with suppress(OSError):
            if fingerprint_code(reference) == expected:
                continue
        raise SettingsError(
            f"'{reference}' was moved or edited during the run, and a new process must load it. "
            "Undo that, or resume with accept_edited_code=true."
        )


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        with naming_extras(), without_collections():
            yield
    except (Exception, SystemExit) as error:
        reason = error if isinstance(error, SettingsError) else _describe(error)
        raise SettingsError(f"cannot load {what}: {reason}") from None


def _import(reference: str) -> ModuleType:
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        return _import_file(Path(source).expanduser().resolve())
    return importlib.import_module(source)


@cache
def _import_file(path: Path) -> ModuleType:
    # The prefix keeps a file called `math.py` from replacing the module of that name.
    spec = importlib.util.spec_from_file_location(f"antiphon_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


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
            result = function(argument)
            if inspect.isawaitable(result):
                waiting = _await(result, outcome)
                if own_loop:
                    result = asyncio.run(waiting)
                else:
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
        f"the function raised {_describe(error)}{''.join(own[-1:])}",
        "".join(traceback.format_exception(error, limit=0)),
    )


def _is_library(file: str) -> bool:
    return file.startswith((sysconfig.get_path("stdlib"), sysconfig.get_path("purelib")))


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"
