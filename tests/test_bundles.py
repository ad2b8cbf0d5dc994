import asyncio

import pytest

from deployments import apps
from deployments.bundles import Bundling
from deployments.client import call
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


async def test_a_death_fails_every_call_of_its_bundle(handle):
    asked = (call(handle, "answer", given) for given in ("wait", "die"))
    errors = await asyncio.gather(*asked, return_exceptions=True)
    assert list(map(type, errors)) == [ReplicaLostError] * 2
