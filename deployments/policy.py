"""The Policy deployment: one engine, behind a bounded queue that control calls go around."""

import asyncio
from collections import defaultdict
from collections.abc import Mapping

from deployments.bundles import TakesBundles
from deployments.ports import listen_on_node_address
from runtime.agents.attempt import Call
from runtime.agents.capture import Coords, Record, capture
from runtime.batching import Batcher
from runtime.bounds import Bound
from runtime.engines.base import Engine, EngineSpec, Request
from runtime.errors import ReplicaLostError, TrajectoryError
from runtime.imports import without_collections
from runtime.refit.protocol import Bucket, Descriptor, Link
from runtime.storage.staging import Staging
from runtime.threads import in_thread
from runtime.trajectory import Trajectory, Version
from runtime.user_code import require_unedited

_Served = tuple[Coords, Trajectory]
# Reading one call back means reading all that share its file.
_STAGED_TOGETHER = 16


class Policy(TakesBundles):
    """Loads in the background, so that an error reaches the first caller instead of Serve's log."""

    def __init__(self, spec: EngineSpec, code: Mapping[str, str]) -> None:
        listen_on_node_address()
        self._bound = Bound(spec.settings.concurrency, spec.settings.queue)
        self._engine = asyncio.ensure_future(in_thread(self._build, spec, code))
        self._staged = Batcher(self._stage, _STAGED_TOGETHER)
        self._refit: str | None = None
        self._is_known = False

    def _build(self, spec: EngineSpec, code: Mapping[str, str]) -> Engine:
        require_unedited(code)
        with without_collections():
            from runtime.backends import load_backend

        self._backend = load_backend(spec.model)
        return self._backend.engine(spec)

    async def generate(self, request: Request) -> list[Trajectory]:
        async with self._bound.turn():
            samples = await (await self._ready()).generate(request)
        if len(samples) != len(request.seeds):
            raise TrajectoryError(f"asked for {len(request.seeds)} samples, got {len(samples)}")
        for sample in samples:
            self._backend.check_sample(sample)
        return samples

    async def complete(self, call: Call) -> _Served:
        """Serves an agent's call. It is on disk before anyone hears of it."""
        (sample,) = await self.generate(call.request)
        (served,) = await self._staged([(call, sample)])
        if isinstance(served, OSError):
            raise served
        return served

    def _stage(self, calls: list[tuple[Call, Trajectory]]) -> list[_Served | OSError]:
        records: dict[Staging, dict[int, Record]] = defaultdict(dict)
        served: dict[int, _Served | OSError] = {}
        for at, (call, sample) in enumerate(calls):
            kept = self._backend.chat().cut(sample, call.stops) if call.stops else sample
            record, coords = capture(call.admission, call.request.prompt.tokens, kept)
            records[call.staging][at], served[at] = record, (coords, kept)
        for staging, together in records.items():
            try:
                staging.stage(*together.values())
            except OSError as error:  # The folder of a call that was given up may be gone.
                served |= dict.fromkeys(together, error)
        return list(served.values())

    async def describe(self) -> Descriptor:
        self._is_known = True
        return await (await self._ready()).describe()

    async def pause(self, refit: str, link: Link) -> None:
        if not self._is_known:
            raise ReplicaLostError("it restarted during the refit")
        self._refit = refit
        await (await self._ready()).pause(link)

    async def load(self, refit: str, bucket: Bucket) -> None:
        await (await self._during(refit)).load(bucket)

    async def resume(self, refit: str, version: Version | None) -> None:
        await (await self._during(refit)).resume(version)

    async def forget(self) -> None:
        self._refit = None
        await (await self._ready()).forget()

    async def _ready(self) -> Engine:
        return await asyncio.shield(self._engine)

    async def _during(self, refit: str) -> Engine:
        if refit != self._refit:
            raise ReplicaLostError("it restarted during the refit")
        return await self._ready()
