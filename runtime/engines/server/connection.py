"""Reaches a replica's SGLang or SGLang-Omni server, and describes it to WeightSync."""

import os
from urllib.parse import urlsplit

from runtime.engines.base import EngineSpec
from runtime.engines.server.api import APIS, Api
from runtime.engines.server.presence import Presence
from runtime.errors import RefitError
from runtime.families.base import Family
from runtime.refit.protocol import Descriptor, Transport
from runtime.refit.transports import host_id


class Connection:
    def __init__(self, family: Family, spec: EngineSpec) -> None:
        self._family, self._spec = family, spec
        self._presence = Presence(spec, family.folder)
        self.process = self._presence.process

    @property
    def api(self) -> Api:
        presence = self._presence
        return APIS[self._spec.settings.kind](presence.client, self._family, presence.admin_seconds)

    async def open(self) -> Descriptor:
        """Waits for the server, after starting it again if it is ours and has died."""
        if self.process and self._presence.has_answered and not self.process.is_alive:
            self._presence.relaunch()
        await self._presence.wait(lambda _: self.api.is_up())
        if self.process:
            self.process.watch()
        return await self._describe()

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
