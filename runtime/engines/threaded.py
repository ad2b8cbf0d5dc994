"""What the embedded engines share: a scheduler on a thread of its own, behind `Engine`."""

import asyncio
import dataclasses
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from runtime.devices import Movable
from runtime.engines.base import EngineSpec, Request
from runtime.errors import NoWeightsError
from runtime.refit.protocol import Bucket, Descriptor, Link
from runtime.refit.receiver import Receiver
from runtime.refit.transports import describe_process
from runtime.trajectory import Trajectory, Version

_STEPS_PER_SYNC = {"cpu": 1, "cuda": 8}


@dataclass(eq=False)
class Job:
    """One group, from its arrival to its last sample."""

    request: Request
    result: Future[list[Trajectory]] = field(default_factory=Future)
    done: dict[int, Trajectory] = field(default_factory=dict)

    def settle(self, error: BaseException | None = None) -> None:
        with suppress(InvalidStateError):  # The caller has cancelled.
            if error is None:
                self.result.set_result([self.done[index] for index in sorted(self.done)])
            else:
                self.result.set_exception(error)


class Schedule(Protocol):
    @property
    def has_work(self) -> bool: ...

    def add(self, job: Job, /) -> None: ...

    def use(self, version: Version) -> None: ...

    def advance(self, steps: int) -> None: ...

    def fail(self, error: BaseException) -> None: ...


class ThreadedEngine:
    """One thread does all model work, so a refit simply takes its turn between two steps."""

    def __init__(
        self,
        scheduler: Schedule,
        tensors: Mapping[str, Tensor],
        device: torch.device,
        dtype: torch.dtype,
        spec: EngineSpec,
        model: Movable | None = None,
    ) -> None:
        self._scheduler, self._device = scheduler, device
        self._visitor = model if spec.takes_turns else None
        if model and not spec.takes_turns:
            model.arrive()
        self._receiver = Receiver(tensors, spec.refit)
        self._descriptor = describe_process(device, dtype, spec.refit.cumem_mode)
        self._thread = ThreadPoolExecutor(1, "engine", self._enter_thread)
        self._has_weights = self._paused = self._advancing = False

    async def describe(self) -> Descriptor:
        link, is_away = self._receiver.link, self._visitor is not None
        return dataclasses.replace(self._descriptor, link=link, is_away=is_away)

    async def generate(self, request: Request) -> list[Trajectory]:
        job = Job(request)
        self._thread.submit(self._add, job)
        return await asyncio.wrap_future(job.result)

    async def pause(self, link: Link) -> None:
        def pause() -> None:
            self._has_weights, self._paused = False, True
            if self._visitor:
                self._visitor.arrive()
            self._receiver.begin(link)

        self._receiver.interrupt(unless=link)
        await self._in_turn(pause)

    async def load(self, bucket: Bucket) -> None:
        await self._in_turn(lambda: self._receiver.load(bucket))

    async def resume(self, version: Version | None) -> None:
        def resume() -> None:
            self._receiver.finish()
            if version is None:
                return
            self._scheduler.use(version)
            self._has_weights, self._paused = True, False
            self._keep_going()

        await self._in_turn(resume)

    async def forget(self) -> None:
        def forget() -> None:
            self._has_weights = self._paused = False
            self._scheduler.fail(NoWeightsError("the replica gave up its weights"))
            self._receiver.close()
            if self._visitor:
                self._visitor.leave()

        self._receiver.interrupt()
        await self._in_turn(forget)

    async def close(self) -> None:
        await self.forget()
        self._thread.shutdown()

    def _enter_thread(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)

    async def _in_turn(self, work: Callable[[], None]) -> None:
        await asyncio.wrap_future(self._thread.submit(work))

    def _add(self, job: Job) -> None:
        if self._has_weights or self._paused:
            self._scheduler.add(job)
            self._keep_going()
        else:
            job.settle(NoWeightsError("the replica has no weights yet"))

    def _keep_going(self) -> None:
        if self._has_weights and self._scheduler.has_work and not self._advancing:
            self._advancing = True
            self._thread.submit(self._advance)

    def _advance(self) -> None:
        self._advancing = False
        if self._has_weights:
            try:
                self._scheduler.advance(_STEPS_PER_SYNC[self._device.type])
            except Exception as error:
                self._scheduler.fail(error)
            self._keep_going()
