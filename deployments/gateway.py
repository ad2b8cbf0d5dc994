"""The Gateway deployment: runs an agent's attempts, and answers their calls."""

import asyncio
from collections.abc import Mapping
from functools import partial
from typing import Any

from deployments.client import call
from deployments.ports import listen_on_node_address
from runtime.agents.gateway import Gateway, Outcome, bypass_proxies
from runtime.config.agent import AgentSettings
from runtime.config.run import ModelSettings
from runtime.engines.base import Request
from runtime.imports import without_collections
from runtime.storage.staging import Staging
from runtime.user_code import require_unedited


class AgentGateway:
    def __init__(
        self, settings: AgentSettings, model: ModelSettings, code: Mapping[str, str]
    ) -> None:
        listen_on_node_address()
        self._gateway = asyncio.ensure_future(_start(settings, model, code))

    async def ready(self) -> None:
        await asyncio.shield(self._gateway)

    async def close(self) -> None:
        await (await self._gateway).close()

    async def run(self, request: Request, staging: Staging, caller: Any) -> Outcome:
        """The calls go back through `caller`, which knows the replicas and waits for refits."""
        gateway = await asyncio.shield(self._gateway)
        return await gateway.run(request, staging, partial(call, caller, "complete"))


async def _start(settings: AgentSettings, model: ModelSettings, code: Mapping[str, str]) -> Gateway:
    bypass_proxies(settings.host)  # The agent's module may make a client as it is imported.

    def build() -> Gateway:
        require_unedited(code)
        with without_collections():
            from runtime.backends import load_backend

        return Gateway(settings, load_backend(model, download=False).chat())

    gateway = await asyncio.to_thread(build)
    await gateway.start()
    return gateway
