"""Joins the calls that arrive while a model is busy into its next batch."""

import asyncio
from collections.abc import Callable, Sequence

from runtime.threads import in_thread


class Batcher[Item, Result]:
    """Runs a blocking function of many items in a thread, one batch at a time.

    An idle batcher starts at once. A call's items are never split, so a `size` of 1 runs each call
    alone. Items are dropped when their call ends, whether it returns, fails or is cancelled.
    """

    def __init__(self, run: Callable[[list[Item]], Sequence[Result]], size: int) -> None:
        self._run = run
        self._size = size
        self._waiting: dict[asyncio.Future[list[Result]], Sequence[Item]] = {}
        self._worker: asyncio.Task[None] | None = None

    async def __call__(self, items: Sequence[Item]) -> list[Result]:
        future: asyncio.Future[list[Result]] = asyncio.get_running_loop().create_future()
        self._waiting[future] = items
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await future
        finally:
            self._waiting.pop(future, None)

    async def _work(self) -> None:
        while self._waiting:
            await self._run_batch(self._take())

    def _take(self) -> dict[asyncio.Future[list[Result]], Sequence[Item]]:
        batch: dict[asyncio.Future[list[Result]], Sequence[Item]] = {}
        count = 0
        for future, items in list(self._waiting.items()):
            count += len(items)
            if batch and count > self._size:
                break
            batch[future] = self._waiting.pop(future)
        return batch

    async def _run_batch(self, batch: dict[asyncio.Future[list[Result]], Sequence[Item]]) -> None:
        try:
            results = await in_thread(self._run, [i for c in batch.values() for i in c])
        except Exception as error:
            for future in batch:
                if not future.done():
                    future.set_exception(error)
            return
        start = 0
        for future, items in batch.items():
            if not future.done():
                future.set_result(list(results[start : start + len(items)]))
            start += len(items)
