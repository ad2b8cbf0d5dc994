"""Bounds on how much goes on at once: inside a replica, and on the way to it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager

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


class Turns:
    """Lets `room` callers in at a time, in their order of arrival, or one that must be alone."""

    def __init__(self, room: int) -> None:
        self._room, self._places, self._door = room, asyncio.Semaphore(room), asyncio.Lock()

    @asynccontextmanager
    async def take(self, *, alone: bool = False) -> AsyncIterator[None]:
        async with AsyncExitStack() as places:
            async with self._door:
                for _ in range(self._room if alone else 1):
                    await places.enter_async_context(self._places)
            yield
