"""Calls that are made at the same moment travel to a replica as one.

A call through Serve costs over a millisecond, which is more than a short group takes. Each result
still comes back as soon as it is ready.
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from types import SimpleNamespace
from typing import Any

from deployments.client import Plain, as_raised, call
from runtime.errors import AntiphonError

type _Asked = list[tuple[Any, asyncio.Future[Any]]]


class TakesBundles:
    async def each(self, method: str, arguments: Sequence[Any]) -> AsyncIterator[Plain]:
        """Yields results and errors, by the place of their argument."""

        async def one(argument: Any) -> Any:
            try:
                return await getattr(self, method)(argument)
            except AntiphonError as error:
                return error

        places = {asyncio.create_task(one(given)): at for at, given in enumerate(arguments)}
        try:
            while places:
                done, _ = await asyncio.wait(places, return_when=asyncio.FIRST_COMPLETED)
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
        self._asked: _Asked = []
        self._sending: set[asyncio.Task[None]] = set()

    def __getattr__(self, method: str) -> Any:
        is_bundled = method == self._method
        return SimpleNamespace(remote=self._ask) if is_bundled else getattr(self._handle, method)

    def _ask(self, argument: Any) -> asyncio.Future[Any]:
        if not self._asked:
            task = asyncio.create_task(self._send())
            self._sending.add(task)
            task.add_done_callback(self._sending.discard)
        self._asked.append((argument, asyncio.get_running_loop().create_future()))
        return self._asked[-1][1]

    async def _send(self) -> None:
        asked, self._asked = self._asked, []
        answered = asyncio.gather(*(answer for _, answer in asked), return_exceptions=True)
        receiving = asyncio.create_task(self._receive(asked))
        await asyncio.wait([answered, receiving], return_when=asyncio.FIRST_COMPLETED)
        if receiving.done():
            error = asyncio.CancelledError() if receiving.cancelled() else receiving.exception()
            for _, answer in asked:
                _settle(answer, error)
        elif any(answer.cancelled() for _, answer in asked):
            receiving.cancel()
        await asyncio.gather(receiving, return_exceptions=True)

    async def _receive(self, asked: _Asked) -> None:
        if len(asked) == 1:
            _settle(asked[0][1], await call(self._handle, self._method, asked[0][0]))
            return
        replies = self._stream.each.remote(self._method, Plain([given for given, _ in asked]))
        with as_raised(replies):
            async for results in replies:
                for at, result in results.items():
                    _settle(asked[at][1], result)


def _settle(answer: asyncio.Future[Any], result: Any) -> None:
    if not answer.done():
        (answer.set_exception if isinstance(result, BaseException) else answer.set_result)(result)
