"""A replica's server, attached or launched, and the wait for it to answer."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from runtime.engines.base import EngineSpec
from runtime.engines.server.process import ServerProcess
from runtime.errors import EngineError
from runtime.http_client import Client

_FIRST_CONTACT_SECONDS, _POLL_SECONDS = 3, 0.25


class Presence:
    def __init__(self, spec: EngineSpec, model: Path) -> None:
        self._spec = spec
        self.process = None if spec.settings.is_attached else ServerProcess(spec, model)
        self.has_answered = False

    @property
    def client(self) -> Client:
        spec = self._spec
        if self.process:
            return self.process.client
        return Client(spec.settings.urls[spec.replica], spec.admin_key)

    @property
    def admin_seconds(self) -> float:
        """A little under WeightSync's deadline, because here more is known about the cause."""
        return 0.8 * self._spec.refit.timeout

    def relaunch(self) -> None:
        assert self.process
        self.process.stop()
        self.process.start()

    async def wait(self, is_up: Callable[[float], Awaitable[bool]]) -> None:
        """`is_up` is given the seconds that are left."""
        process, settings = self.process, self._spec.settings
        patience = settings.restart_timeout if self.has_answered else _FIRST_CONTACT_SECONDS
        deadline = time.monotonic() + (self._spec.refit.start_timeout if process else patience)
        while not await is_up(max(deadline - time.monotonic(), 1)):
            if process and not process.is_alive:
                raise EngineError(f"the {settings.kind} server exited: {process.stop()}")
            if time.monotonic() > deadline:
                raise self._absence()
            await asyncio.sleep(_POLL_SECONDS)
        self.has_answered = True

    def _absence(self) -> EngineError:
        url, patience = self.client.url, self._spec.settings.restart_timeout
        if self.has_answered and not self.process:
            return EngineError(f"{url} did not come back in engine.restart_timeout={patience:g} s")
        advice = self.process.stop() if self.process else "Start it, or fix engine.urls."
        return EngineError(f"no server is ready at {url}. {advice}")
