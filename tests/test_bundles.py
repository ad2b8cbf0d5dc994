import asyncio
import pickle
from types import SimpleNamespace

import numpy as np
import pytest

from deployments import apps, bundles
from deployments.bundles import Bundling
from deployments.client import Local, Plain, call
from runtime.errors import BusyError, ReplicaLostError
from tests.support.echo import Echo


@pytest.fixture(scope="module")
def handle(cluster):
    apps.start_serve()
    apps.deploy({"echo": (apps.App(Echo, (), "Echo"), {"num_cpus": 0})})
    apps.wait_until_placed(["echo"], 60)
    yield Bundling(apps.handle_of("echo"), "answer")
    apps.remove(["echo"])


async def test_calls_in_one_bundle_end_apart_and_are_cancelled_together(handle):
    slow, quick, refused = (
        asyncio.create_task(call(handle, "answer", given)) for given in ("wait", 7, "refuse")
    )
    assert await quick == 7 and not slow.done()
    with pytest.raises(BusyError):
        await refused
    assert await call(handle, "seen") == {"bundles": [3], "waiting": 1}
    slow.cancel()
    async with asyncio.timeout(30):
        while (await call(handle, "seen"))["waiting"]:
            await asyncio.sleep(0.05)


async def test_calls_that_closely_follow_a_message_gather_and_are_not_sent_if_cancelled(
    handle, monkeypatch
):
    async def ask(given):
        answer = handle.answer.remote(given)
        await asyncio.sleep(0.001)
        return answer

    monkeypatch.setattr(bundles, "_SECONDS_APART", 1)
    monkeypatch.setattr(bundles, "_BURST", 1)
    handle = Bundling(apps.handle_of("echo"), "answer")
    assert await asyncio.gather(*[await ask(given) for given in range(5)]) == [*range(5)]
    assert (await call(handle, "seen"))["bundles"][-1] == 4
    (await ask("wait")).cancel()
    await asyncio.gather(*handle._sending)
    assert not (await call(handle, "seen"))["waiting"]


async def test_only_a_flood_of_messages_is_slowed(monkeypatch):
    clock, pace = [0.0], bundles._Pace()

    async def sleep(seconds):
        clock[0] += seconds

    monkeypatch.setattr(bundles, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(bundles, "asyncio", SimpleNamespace(sleep=sleep))
    for began in (0, 100):
        clock[0], left = began, []
        for _ in range(18):
            await pace.wait()
            left.append(clock[0] - began)
        assert left == pytest.approx([0] * 16 + [0.02, 0.04], abs=1e-9)


async def test_a_death_fails_every_call_of_its_bundle_that_has_not_ended(handle):
    quick, *slow = (asyncio.create_task(call(handle, "answer", x)) for x in (7, "wait", "wait"))
    assert await quick == 7
    errors = await asyncio.gather(*slow, call(handle, "answer", "die"), return_exceptions=True)
    assert list(map(type, errors)) == [ReplicaLostError] * 3


async def test_a_call_that_the_replica_cancels_is_lost_and_does_not_end_its_caller_in_silence():
    async def answer():
        raise asyncio.CancelledError

    with pytest.raises(ReplicaLostError):
        await call(Local(SimpleNamespace(answer=answer)), "answer")


def test_arrays_of_any_layout_arrive_equal_and_writable_and_a_shared_one_stays_shared():
    table = np.arange(12, dtype=np.float32).reshape(3, 4)
    sent = [table, table.T, table[::2, 1], table[:0], np.array(True), np.array([{}, "a"], object)]
    *arrived, again = pickle.loads(pickle.dumps(Plain([*sent, table])))
    assert again is arrived[0]
    for ours, original in zip(arrived, sent, strict=True):
        np.testing.assert_array_equal(ours, original, strict=True)
        assert ours.flags.writeable
