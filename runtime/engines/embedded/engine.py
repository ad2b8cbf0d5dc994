"""The embedded engine: a scheduler on a thread of its own, behind the async `Engine` interface."""

import asyncio
import dataclasses
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from runtime.batching import Batcher
from runtime.devices import claim_device, compute_dtype
from runtime.engines.base import EngineSpec, Request
from runtime.engines.embedded.batch import Batch
from runtime.engines.embedded.decoder import cache_bytes_per_token
from runtime.engines.embedded.scheduler import Job, Scheduler
from runtime.errors import NoWeightsError
from runtime.families.base import Family
from runtime.refit.protocol import Bucket, Descriptor, Link
from runtime.refit.receiver import Receiver
from runtime.refit.transports import describe_process
from runtime.trajectory import Trajectory, Version

_STEPS_PER_SYNC = {"cpu": 1, "cuda": 8}
_RENDER_BATCH = 128


class EmbeddedEngine:
    """One thread does all model work, so a refit simply takes its turn between decoding steps."""

    def __init__(self, family: Family, spec: EngineSpec) -> None:
        self._device = claim_device(spec.device, deterministic=spec.deterministic)
        self._dtype = compute_dtype(spec.model, spec.device)
        render = family.renderer(self._device, random_weights=spec.model.random_weights)
        self._render = Batcher(render, 1 if spec.deterministic else _RENDER_BATCH)
        affordable = self._memory() // 4 // cache_bytes_per_token(family.backbone, self._dtype)
        slots = 1 + (spec.settings.cache_tokens or min(spec.tokens, affordable))
        batch = Batch(family, spec.samples, slots, self._device, self._dtype)
        self._scheduler = Scheduler(
            batch, spec.samples, slots, family.cells, alone=spec.deterministic
        )
        self._receiver = Receiver(batch.decoder.tensors, spec.refit)
        self._descriptor = describe_process(self._device, self._dtype, spec.refit.cumem_mode)
        self._thread = ThreadPoolExecutor(1, "engine", self._enter_thread)
        self._has_weights = self._paused = self._advancing = False

    async def describe(self) -> Descriptor:
        return dataclasses.replace(self._descriptor, link=self._receiver.link)

    async def generate(self, request: Request) -> list[Trajectory]:
        job = Job(request)
        self._thread.submit(self._add, job)
        samples = await asyncio.wrap_future(job.result)
        outputs = await self._render([sample.actions for sample in samples])
        return [dataclasses.replace(s, output=o) for s, o in zip(samples, outputs, strict=True)]

    async def pause(self, link: Link) -> None:
        def pause() -> None:
            self._has_weights, self._paused = False, True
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

        self._receiver.interrupt()
        await self._in_turn(forget)

    async def close(self) -> None:
        await self.forget()
        self._thread.shutdown()

    def _memory(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.mem_get_info(self._device)[1]
        return psutil.virtual_memory().total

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
