import asyncio
import gc
import threading
import weakref

import pytest

from runtime.audio import Audio
from runtime.batching import Batcher


class GatedModel:
    """Holds every batch until `gate` is set."""

    def __init__(self):
        self.batches = []
        self.busy = threading.Event()
        self.gate = threading.Event()

    def __call__(self, clips):
        self.batches.append(b"".join(clip.data for clip in clips))
        self.busy.set()
        assert self.gate.wait(30)
        if b"!" in self.batches[-1]:
            raise ValueError("bad clip")
        return [clip.data.upper() for clip in clips]


async def submit(batcher, model, *calls):
    """Starts the first call, and queues the others behind it."""
    tasks, references = [], []
    for call in calls:
        clips = [Audio(bytes([letter])) for letter in call]
        references += map(weakref.ref, clips)
        tasks.append(asyncio.create_task(batcher(clips)))
        await asyncio.to_thread(model.busy.wait)
    return tasks, references


async def assert_released(references):
    """Worker threads let go a moment after they answer."""
    async with asyncio.timeout(10):
        while any(reference() is not None for reference in references):
            gc.collect()
            await asyncio.sleep(0.01)


@pytest.mark.parametrize(
    ("size", "batches"),
    [(4, [b"a", b"bcde", b"f", b"ghijk"]), (1, [b"a", b"bc", b"de", b"f", b"ghijk"])],
)
async def test_waiting_calls_share_batches_and_are_never_split(size, batches):
    model = GatedModel()
    batcher = Batcher(model, size)
    calls = [b"a", b"bc", b"de", b"f", b"ghijk"]
    tasks, references = await submit(batcher, model, *calls)
    model.gate.set()
    assert [b"".join(r) for r in await asyncio.gather(*tasks)] == [c.upper() for c in calls]
    assert model.batches == batches
    await assert_released(references)


async def test_a_failed_batch_releases_its_items_and_the_next_one_runs():
    model = GatedModel()
    batcher = Batcher(model, 4)
    tasks, references = await submit(batcher, model, b"a!", b"b")
    model.gate.set()
    results = [repr(r) for r in await asyncio.gather(*tasks, return_exceptions=True)]
    assert results == ["ValueError('bad clip')", "[b'B']"]
    del tasks
    await assert_released(references)


async def test_cancelled_calls_release_their_items_and_spare_the_others():
    model = GatedModel()
    batcher = Batcher(model, 4)
    tasks, references = await submit(batcher, model, b"a", b"b", b"c")
    tasks.pop(0).cancel()
    tasks.pop(0).cancel()
    await assert_released(references[1:2])
    model.gate.set()
    assert await tasks.pop() == [b"C"]
    assert model.batches == [b"a", b"c"]
    await assert_released(references)
