import asyncio
import os

from deployments.bundles import TakesBundles
from deployments.ports import listen_on_node_address
from runtime.errors import BusyError


class Echo(TakesBundles):
    def __init__(self):
        listen_on_node_address()
        self._seen = {"bundles": [], "waiting": 0}

    async def seen(self):
        return self._seen

    async def each(self, method, arguments):
        self._seen["bundles"].append(len(arguments))
        async for results in super().each(method, arguments):
            yield results

    async def answer(self, given):
        if given == "refuse":
            raise BusyError("full")
        if given == "die":
            os._exit(1)
        if given == "wait":
            self._seen["waiting"] += 1
            try:
                await asyncio.Event().wait()
            finally:
                self._seen["waiting"] -= 1
        return given
