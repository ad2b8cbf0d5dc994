"""An SGLang or SGLang-Omni server, behind the `Engine` interface.

Each refit leaves a new label as the server's `weight_version`. A group is returned only if the
label is still there after its last sample, so none can come from a server that has restarted.
"""

import asyncio
import dataclasses
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import torch

from runtime.engines.base import EngineSpec, Request
from runtime.engines.server.api import Api
from runtime.engines.server.connection import Connection
from runtime.engines.server.proof import Proof
from runtime.engines.server.samples import read_tokens, read_trace
from runtime.errors import (
    EngineError,
    NoWeightsError,
    RefitError,
    ReplicaLostError,
    SettingsError,
    TrajectoryError,
)
from runtime.families.base import Family
from runtime.http_client import NoAnswerError, UnreachableError
from runtime.refit.protocol import COLLECTIVE, Bucket, Descriptor, Link
from runtime.trajectory import Stop, Trajectory, Version

_OURS = "antiphon-"


class ServerEngine:
    def __init__(self, family: Family, spec: EngineSpec) -> None:
        if family.makes == "audio" and spec.settings.kind != "sglang-omni":
            raise SettingsError(f"engine.kind={spec.settings.kind} makes no audio; use sglang-omni")
        self._family, self._settings = family, spec.refit
        self._connection = Connection(family, spec)
        self._proof = Proof([weight.name for weight in family.weights])
        self._room = asyncio.Semaphore(spec.settings.max_batch)
        self._unpaused, self._idle = asyncio.Event(), asyncio.Event()
        self._unpaused.set()
        self._groups = self._refits = 0
        self._descriptor: Descriptor | None = None
        self._link: Link | None = None
        self._label = ""
        self._version: Version | None = None
        self._is_half_written = False

    @property
    def _api(self) -> Api:
        return self._connection.api

    async def generate(self, request: Request) -> list[Trajectory]:
        async with self._between_refits() as version:
            expected = self._label
            tasks = [asyncio.create_task(self._sample(request, s, version)) for s in request.seeds]
            try:
                samples = await asyncio.gather(*tasks)
                label = await self._api.label()
            except (UnreachableError, NoAnswerError) as error:
                self._start_over()
                raise ReplicaLostError(str(error)) from None
            finally:
                for task in tasks:
                    task.cancel()
            if label != expected:
                self._lose_to(label)
                raise NoWeightsError("the server has restarted")
        if self._family.makes == "audio":
            return samples
        render = self._family.renderer(torch.device("cpu"), random_weights=False)
        outputs = render([sample.actions for sample in samples])
        return [dataclasses.replace(s, output=o) for s, o in zip(samples, outputs, strict=True)]

    async def describe(self) -> Descriptor:
        async with self._administering():
            with suppress(UnreachableError):
                known = None if self._is_half_written else self._descriptor
                if known and (label := await self._api.label()) == self._label:
                    return self._described(known)
                if known:
                    self._lose_to(label)
            self._start_over()
            descriptor = await self._connection.open()
            self._label, self._is_half_written = await self._api.label(), False
            self._descriptor = descriptor
            return self._described(descriptor)

    async def pause(self, link: Link) -> None:
        if link.transport == "none":
            self._freeze(link)
            return
        self._unpaused.clear()
        async with self._administering():
            while self._groups:
                self._idle.clear()
                await self._idle.wait()
            if self._descriptor is None or await self._has_changed():
                raise UnreachableError("the server restarted during the refit")
            if not self._proof.has_baseline:  # Another model's server must be left as it is.
                self._proof.require_places(await self._api.digests())
            self._version, self._is_half_written = None, True
            await self._api.pause()
            if link.transport in COLLECTIVE and link != self._link:
                self._link = link
                await self._api.join(link)
            self._link, self._label = link, _OURS + uuid.uuid4().hex
            self._proof.begin()

    async def load(self, bucket: Bucket) -> None:
        async with self._administering():
            self._proof.note(bucket)
            if self._open_link().transport in COLLECTIVE:
                await self._api.receive(bucket, self._label)

    async def resume(self, version: Version | None) -> None:
        async with self._administering():
            link = self._open_link()
            if link.transport == "none":
                self._version = version and Version(version.incarnation, 0)
                return
            if version and not self._proof.has_baseline:
                raise UnreachableError("the server restarted during the refit")
            self._proof.require_all()
            if link.transport == "disk":
                await self._api.read(link.address, self._label)
            if version is None or self._refits % self._settings.verify_every == 0:
                self._proof.check(await self._api.digests())
            if await self._has_changed():
                raise RefitError("the server reported success, but kept its old weight_version")
            if version:
                await self._api.proceed()
                self._version = version
                self._unpaused.set()
            self._refits, self._is_half_written = self._refits + 1 if version else 0, False

    async def forget(self) -> None:
        """A server that is half written stays paused, so that nobody else samples from it."""
        link = self._link
        self._start_over()
        self._unpaused.set()
        if link and link.transport in COLLECTIVE:
            with suppress(EngineError):
                await self._api.leave()

    async def close(self) -> None:
        if self._connection.process:
            self._connection.process.stop()
        await self.forget()

    async def _sample(self, request: Request, seed: int, version: Version) -> Trajectory:
        stop_ids = [] if request.ignore_stop else list(getattr(self._family, "stop_ids", ()))
        try:
            async with self._room:
                reply = await self._api.sample(request, seed, stop_ids)
            if self._family.makes == "audio":
                sample = read_trace(reply, self._family, version)
            else:
                sample = read_tokens(reply, stop_ids, request.max_length, version)
            counted = reply["meta_info"]["prompt_tokens"], reply["meta_info"]["completion_tokens"]
            if counted != (ours := (len(request.prompt.tokens), len(sample))):
                raise TrajectoryError(f"it counts {counted} prompt tokens and steps, not {ours}")
            is_cut_short = sample.stop == Stop.TRUNCATED and len(sample) < request.max_length
            if is_cut_short or len(sample) > request.max_length:
                raise TrajectoryError(
                    f"it ends after {len(sample)} steps, and rollout.max_length is "
                    f"{request.max_length}. Lower that, or raise the server's own limit."
                )
        except (KeyError, IndexError, TypeError, ValueError) as error:
            reason = error if isinstance(error, TrajectoryError) else repr(error)
            raise TrajectoryError(f"bad reply from {self._api.client.url}: {reason}") from None
        return sample

    def _freeze(self, link: Link) -> None:
        if self._label.startswith(_OURS):
            raise RefitError(
                f"{self._api.client.url} holds the weights of an earlier refit, and "
                "refit.transport=none takes it for the starting model. Restart it."
            )
        self._link = link

    @asynccontextmanager
    async def _between_refits(self) -> AsyncIterator[Version]:
        while not self._unpaused.is_set():
            await self._unpaused.wait()
        if self._version is None:
            raise NoWeightsError("the server has no verified weights")
        self._groups += 1
        try:
            yield self._version
        finally:
            self._groups -= 1
            self._idle.set()

    @asynccontextmanager
    async def _administering(self) -> AsyncIterator[None]:
        """Says what a failed admin call means for the refit."""
        try:
            yield
        except UnreachableError as error:
            self._start_over()
            raise ReplicaLostError(str(error)) from None
        except NoAnswerError as error:
            self._start_over()
            if process := self._connection.process:
                process.stop()
                raise ReplicaLostError(f"{error}, so it was stopped") from None
            raise RefitError(
                f"{error}. If it is not just slow (refit.timeout), it is blocked in a collective "
                "and needs a restart."
            ) from None
        except EngineError as error:
            raise RefitError(str(error)) from None
        except (KeyError, IndexError, TypeError) as error:
            raise RefitError(
                f"unexpected reply from {self._api.client.url} ({error!r}). Is engine.kind right?"
            ) from None

    def _lose_to(self, label: str) -> None:
        """A server that restarted is taken back. One that another run has taken is not."""
        self._start_over()
        if label.startswith(_OURS):
            raise EngineError(f"another run or replica is refitting {self._api.client.url}")

    async def _has_changed(self) -> bool:
        return await self._api.label() != self._label

    def _described(self, descriptor: Descriptor) -> Descriptor:
        link = self._link.id if self._link else None
        return dataclasses.replace(
            descriptor, link=link, drains=True, needs_blank=not self._proof.has_baseline
        )

    def _open_link(self) -> Link:
        if self._link is None:
            raise UnreachableError("the server restarted during the refit")
        return self._link

    def _start_over(self) -> None:
        """Takes nothing about the server as known any more."""
        self._descriptor = self._link = self._version = None
        self._proof.drop_baseline()
