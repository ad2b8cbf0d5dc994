"""Finds a replica's server, attached or launched, and describes it to WeightSync."""

import asyncio
import os
import time
from urllib.parse import urlsplit

from runtime.engines.base import EngineSpec
from runtime.engines.server.api import APIS, Api
from runtime.engines.server.process import ServerProcess
from runtime.errors import EngineError, RefitError
from runtime.families.base import Family
from runtime.http_client import Client
from runtime.refit.protocol import Descriptor, Transport
from runtime.refit.transports import host_id

_FIRST_CONTACT_SECONDS = 3
_POLL_SECONDS = 0.25


class Connection:
    def __init__(self, family: Family, spec: EngineSpec) -> None:
        self._family, self._spec = family, spec
        settings = spec.settings
        self.process = None if settings.is_attached else ServerProcess(spec, family.folder)
        self.api = self._new_api()
        self._has_answered = False

    async def open(self) -> Descriptor:
        """Waits for the server, after starting it again if it is ours and has died."""
        if self.process:
            await self._wait_for_launched(self.process)
        else:
            await self._wait_for_attached()
        return await self._describe()

    def _new_api(self) -> Api:
        spec = self._spec
        client = (
            self.process.client
            if self.process
            else Client(spec.settings.urls[spec.replica], spec.admin_key)
        )
        # A little under WeightSync's deadline, because here more is known about the cause.
        return APIS[spec.settings.kind](client, self._family, 0.8 * spec.refit.timeout)

    async def _wait_for_launched(self, process: ServerProcess) -> None:
        if self._has_answered and not process.is_alive:
            process.stop()
            process.start()
            self.api = self._new_api()
        while not await self.api.is_up():
            if not process.is_alive:
                raise EngineError(f"the {self._spec.settings.kind} server exited: {process.stop()}")
            await asyncio.sleep(_POLL_SECONDS)
        self._has_answered = True
        process.watch()

    async def _wait_for_attached(self) -> None:
        patience, url = self._spec.settings.restart_timeout, self.api.client.url
        deadline = time.monotonic() + (patience if self._has_answered else _FIRST_CONTACT_SECONDS)
        while not await self.api.is_up():
            if time.monotonic() > deadline:
                raise EngineError(
                    f"{url} did not come back in engine.restart_timeout={patience:g} s"
                    if self._has_answered
                    else f"no server is ready at {url}. Start it, or fix engine.urls."
                )
            await asyncio.sleep(_POLL_SECONDS)
        self._has_answered = True

    async def _describe(self) -> Descriptor:
        spec, url, facts = self._spec, self.api.client.url, await self.api.facts()
        backend: Transport = "nccl"
        version = spec.settings.nccl_version
        cumem: str | None = spec.settings.nccl_cumem
        if self.process:
            backend = "nccl" if spec.device == "cuda" else "gloo"
            version, cumem = self.process.nccl_version, spec.refit.cumem_mode
        if told := facts.descriptor:
            backend = told["backend"]
            if told["protocol_version"] != 1 or backend not in ("nccl", "gloo"):
                raise RefitError(
                    f"it has update protocol {told['protocol_version']} over {backend}, and the "
                    "trainer 1 over nccl or gloo. Upgrade Antiphon, or use an older server."
                )
            version, cumem = told.get("nccl_version"), told.get("nccl_cumem_enable")
        is_known = backend == "gloo" or version is not None
        best: Transport = backend if is_known else "disk"
        return Descriptor(
            host=host_id() if self.process else None,
            device=os.environ.get("CUDA_VISIBLE_DEVICES") if self.process else None,
            dtype=facts.dtype,
            transports=tuple(dict.fromkeys((best, backend, "gloo", "disk", "none"))),
            nccl_version=version,
            cumem=cumem,
            address=None if self.process else urlsplit(url).hostname,
            ranks=facts.ranks,
        )
