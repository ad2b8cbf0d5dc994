"""Bounded concurrency with a bounded queue, kept inside a replica."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from runtime.errors import BusyError


class Bound:
    """Serve's own limit would make control calls queue behind work, so it is set out of reach."""

    def __init__(self, concurrency: int, queue: int) -> None:
        self._running = asyncio.Semaphore(concurrency)
        self._room = concurrency + queue

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if not self._room:
            raise BusyError("the queue is full")
        self._room -= 1
        try:
            async with self._running:
                yield
        finally:
            self._room += 1
