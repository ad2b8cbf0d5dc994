import asyncio

import pytest

from runtime.bounds import Bound
from runtime.errors import BusyError


async def test_work_is_bounded_then_queued_then_turned_away():
    bound, release, running = Bound(concurrency=2, queue=1), asyncio.Event(), []

    async def work(name):
        async with bound.turn():
            running.append(name)
            await release.wait()

    tasks = [asyncio.create_task(work(name)) for name in "abc"]
    await asyncio.sleep(0)
    assert running == ["a", "b"]
    with pytest.raises(BusyError):
        await work("refused")
    tasks.pop().cancel()
    await asyncio.sleep(0)
    release.set()
    await asyncio.gather(work("d"), *tasks)
    assert running == ["a", "b", "d"]
