"""The WeightSync actor: a version is published only once every replica provably holds it."""

import asyncio
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from deployments.apps import Handle
from deployments.client import call
from placement.plan import Seat
from runtime.config.engine import RefitSettings
from runtime.errors import AntiphonError, RefitError, ReplicaLostError
from runtime.heap import trim_heap
from runtime.refit.negotiation import negotiate, notice_of
from runtime.refit.protocol import Bucket, Descriptor, Link, Route
from runtime.trajectory import Version

_RELEASE_SECONDS = 15


class WeightSync:
    """The trainer drives it: `plan`, `begin`, `deliver` for each bucket, then `commit`."""

    def __init__(self, settings: RefitSettings, rollouts: Any) -> None:
        self._settings, self._rollouts = settings, rollouts
        self._seats: Sequence[Seat] = ()
        self._replicas: Mapping[str, Handle] = {}
        self._seated, self._connected = asyncio.Event(), asyncio.Event()
        self._refit = ""
        self._pause_limit = "timeout"
        self._loading: asyncio.Task[Any] | None = None
        self._notices: list[str] = []

    async def take_seats(self, seats: Sequence[Seat]) -> None:
        self._seats = seats
        self._seated.set()

    async def seats(self) -> Sequence[Seat]:
        """Waits until the trainer's ranks have said where they run."""
        await self._seated.wait()
        return self._seats

    async def connect(self, replicas: Mapping[str, Handle]) -> None:
        self._replicas = replicas
        self._connected.set()

    async def notices(self) -> list[str]:
        """The lines for the user so far, oldest first."""
        return list(self._notices)

    async def plan(self, ranks: Sequence[Descriptor]) -> dict[str, Route]:
        """Compares every party's descriptor before any replica is paused or opens anything."""
        await asyncio.wait_for(self._connected.wait(), self._settings.start_timeout)
        with suppress(RefitError):  # What a refit that failed left on its way.
            await self._loaded()
        descriptors = await self._ask("describe", lambda _: (), "start_timeout")
        self._pause_limit = "timeout"
        if any(theirs.drains for theirs in descriptors.values()):
            self._pause_limit = "drain_timeout"
        elif any(theirs.is_away for theirs in descriptors.values()):
            self._pause_limit = "start_timeout"
        wanted = None if self._settings.transport == "auto" else self._settings.transport
        routes = {
            name: negotiate(ranks, theirs, name, wanted, turn)
            for turn, (name, theirs) in enumerate(descriptors.items())
        }
        for route in routes.values():
            if (notice := notice_of(route, wanted)) and notice not in self._notices:
                self._notices.append(notice)
        return routes

    async def begin(self, links: Mapping[str, Link]) -> None:
        self._refit = uuid.uuid4().hex
        await self._ask("pause", lambda name: (self._refit, links[name]), self._pause_limit)

    async def deliver(self, bucket: Bucket) -> None:
        """Returns once the bucket before is loaded. This one travels while the next is gathered."""
        await self._loaded()
        self._loading = asyncio.create_task(self._ask("load", lambda _: (self._refit, bucket)))

    async def commit(self, version: Version | None) -> None:
        """None ends a refit of zeros, which publishes nothing."""
        await self._loaded()
        await self._ask("resume", lambda _: (self._refit, version))
        if version is not None:
            await self._rollouts.publish.remote(version)
            trim_heap(version.step)

    async def vacate(self) -> None:
        """Has the replicas leave their GPUs until the next refit. A dead one already has."""
        with suppress(ReplicaLostError):
            await self._ask("forget", lambda _: (), "start_timeout")

    async def release(self) -> None:
        """Has the replicas leave their groups. One that cannot does so at its next refit."""
        with suppress(AntiphonError, TimeoutError):
            async with asyncio.timeout(_RELEASE_SECONDS):
                await self._ask("forget", lambda _: ())

    async def _loaded(self) -> None:
        loading, self._loading = self._loading, None
        if loading:
            await loading

    async def _ask(
        self, method: str, arguments: Callable[[str], tuple[Any, ...]], limit: str = "timeout"
    ) -> dict[str, Any]:
        """Calls every replica, and waits for them all, so none is left halfway through a call."""
        seconds = getattr(self._settings, limit)

        async def ask(name: str) -> Any:
            try:
                async with asyncio.timeout(seconds):
                    return await call(self._replicas[name], method, *arguments(name))
            except TimeoutError:
                raise RefitError(
                    f"{name} did not answer `{method}` in refit.{limit}={seconds:g} s"
                ) from None
            except RefitError as error:
                raise type(error)(f"the refit of {name} failed: {error}") from None

        replies = await asyncio.gather(*map(ask, self._replicas), return_exceptions=True)
        for reply in replies:
            if isinstance(reply, BaseException):
                raise reply
        return dict(zip(self._replicas, replies, strict=True))
