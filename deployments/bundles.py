"""Calls that are made at about the same moment travel to a replica as one.

A call through Serve costs over a millisecond, which is more than a short group takes. No result
waits for the rest of its bundle.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from types import SimpleNamespace
from typing import Any

from deployments.client import Plain, as_raised, call
from runtime.errors import AntiphonError

_SECONDS_APART, _BURST = 0.02, 16


class _Pace:
    """A burst of messages leaves at once. Only a longer flood is slowed, to gather company."""

    _next = -math.inf

    async def wait(self) -> None:
        if (early := self._next - time.monotonic()) > 0:
            await asyncio.sleep(early)
        saved_since = time.monotonic() - (_BURST - 1) * _SECONDS_APART
        self._next = max(self._next, saved_since) + _SECONDS_APART


class TakesBundles:
    async def each(self, method: str, arguments: list[Any]) -> AsyncIterator[Plain]:
        """Yields results and errors, by the place of their argument."""

        async def one(argument: Any) -> Any:
            try:
                return await getattr(self, method)(argument)
            except AntiphonError as error:
                return error

        places = {asyncio.create_task(one(given)): at for at, given in enumerate(arguments)}
        arguments.clear()  # Each is freed as its call ends.
        pace = _Pace()
        try:
            while places:
                await asyncio.wait(places, return_when=asyncio.FIRST_COMPLETED)
                await pace.wait()
                done = [task for task in places if task.done()]
                yield Plain({places.pop(task): task.result() for task in done})
        finally:
            for task in places:
                task.cancel()


class Bundling:
    """Stands for a Serve handle. A bundle is cancelled at the replica once all of its calls are."""

    def __init__(self, handle: Any, method: str) -> None:
        """`method` takes one argument. Calls of any other go one by one."""
        self._handle, self._method = handle, method
        self._stream = handle.options(stream=True)
        self._open: _Bundle | None = None
        self._pace = _Pace()
        self._sending: set[asyncio.Task[None]] = set()

    def __getattr__(self, method: str) -> Any:
        is_bundled = method == self._method
        return SimpleNamespace(remote=self._ask) if is_bundled else getattr(self._handle, method)

    def _ask(self, argument: Any) -> asyncio.Future[Any]:
        if self._open is None:
            self._open = _Bundle()
            self._sending.add(task := asyncio.create_task(self._send(self._open)))
            task.add_done_callback(self._sending.discard)
        return self._open.add(argument)

    async def _send(self, bundle: "_Bundle") -> None:
        await self._pace.wait()
        self._open, bundle.sender = None, asyncio.current_task()
        if not bundle.waiting:
            return
        try:
            if len(bundle.arguments) == 1:
                bundle.settle({0: await call(self._handle, self._method, bundle.arguments.pop())})
                return
            replies = self._stream.each.remote(self._method, Plain(bundle.arguments))
            bundle.arguments = []
            with as_raised(replies):
                async for results in replies:
                    bundle.settle(results)
        except (Exception, asyncio.CancelledError) as error:
            bundle.settle(dict.fromkeys(bundle.waiting, error))


class _Bundle:
    """Keeps nothing of a call that has ended, whose result may be a lot of media."""

    def __init__(self) -> None:
        self.arguments: list[Any] = []
        self.waiting: dict[int, asyncio.Future[Any]] = {}
        self.sender: asyncio.Task[Any] | None = None
        self._is_wanted = True

    def add(self, argument: Any) -> asyncio.Future[Any]:
        def ended(answer: asyncio.Future[Any], at: int = len(self.arguments)) -> None:
            del self.waiting[at]
            self._is_wanted &= not answer.cancelled()
            if self.sender and not (self.waiting or self._is_wanted):
                self.sender.cancel()

        answer = self.waiting[len(self.arguments)] = asyncio.get_running_loop().create_future()
        answer.add_done_callback(ended)
        self.arguments.append(argument)
        return answer

    def settle(self, results: dict[int, Any]) -> None:
        while results:
            at, result = results.popitem()
            if (answer := self.waiting.get(at)) and not answer.done():
                is_error = isinstance(result, BaseException)
                (answer.set_exception if is_error else answer.set_result)(result)
