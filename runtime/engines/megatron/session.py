"""megatron-core's dynamic engine as a `Schedule`. Its event loop runs only inside these calls.

The engine stamps each token with a generation epoch, which here is the weights' version, and hands
a finished sample to `stage` before it replies. It does both only behind its coordinator. That runs
as a thread, so it cannot outlive the replica, and listens on loopback.
"""

import asyncio
import multiprocessing
import threading
import uuid
from collections.abc import Awaitable
from contextlib import suppress
from typing import Any

import numpy as np
from megatron.core.inference.data_parallel_inference_coordinator import (
    DataParallelInferenceCoordinator,
)
from megatron.core.inference.engines.dynamic.engine import EngineState
from megatron.core.inference.inference_client import InferenceClient
from megatron.core.inference.inference_request import RequestPayloadStageResult
from megatron.core.inference.sampling_params import SamplingParams

from runtime.engines.base import Request
from runtime.engines.threaded import Job
from runtime.errors import EngineError
from runtime.trajectory import Stop, Trajectory, Version

_TURN_SECONDS, _START_SECONDS = 0.05, 60
_STEPS = 2**32


class Session:
    def __init__(
        self, engine: Any, loop: asyncio.AbstractEventLoop, stop_ids: tuple[int, ...]
    ) -> None:
        self._engine, self._loop, self._stop_ids = engine, loop, stop_ids
        self._jobs: dict[Job, asyncio.Future[list[Trajectory]]] = {}
        self._staged: dict[str, Trajectory | None] = {}
        engine.payload_stager = self
        port = int(_start_coordinator(engine.context.max_requests).rpartition(":")[2])
        self._client = InferenceClient(
            loop.run_until_complete(
                engine.start_listening_to_data_parallel_coordinator(port, False)
            )
        )
        self._client.start(loop, _START_SECONDS)

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def add(self, job: Job) -> None:
        async def sample_all() -> list[Trajectory]:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._sample(one)) for one in job.request.one_by_one()]
            return [task.result() for task in tasks]

        self._jobs[job] = self._loop.create_task(sample_all())

    def suspend(self) -> None:
        """Stops between two steps, and drops the cache. Unfinished samples keep their tokens."""
        if self._engine.state == EngineState.RUNNING:
            self._client.pause_engines()
            self._run(self._engine.wait_until(EngineState.PAUSED))
            self._client.suspend_engines()
            self._run(self._engine.wait_until(EngineState.SUSPENDED))

    def use(self, version: Version) -> None:
        self._client.set_generation_epoch(version.incarnation * _STEPS + version.step)
        self._client.resume_engines()
        self._run(self._engine.wait_until(EngineState.RESUMED))
        self._client.unpause_engines()
        self._run(self._engine.wait_until(EngineState.RUNNING))

    def advance(self, steps: int) -> None:
        """Only here are requests aborted: a suspended engine would crash on that."""
        for job in [job for job in self._jobs if job.result.done()]:
            self._jobs.pop(job).cancel()
        self._run(asyncio.sleep(_TURN_SECONDS))
        for job, task in list(self._jobs.items()):
            if task.done():
                error = self._jobs.pop(job).exception()
                job.done = {} if error else dict(enumerate(task.result()))
                job.settle(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)

    def fail(self, error: BaseException) -> None:
        for job in self._jobs:
            job.settle(error)

    def stage(
        self, uid: str, payload: Any, *, finished_metadata: Any, offload_params: dict[str, str]
    ) -> Any:
        """A boundary of the epochs is the last token that the weights before had sampled."""
        if (key := offload_params["key"]) in self._staged:
            actions = np.array(payload.generated_token_ids, np.int32)[:, None]
            versions = np.zeros((len(actions), 2), np.int32)
            for boundary, epoch in finished_metadata.policy_epoch:
                first = max(boundary + 1 - len(payload.prompt_token_ids), 0)
                versions[first:] = divmod(epoch, _STEPS)
            self._staged[key] = Trajectory(
                actions,
                np.ones_like(actions, np.bool_),
                np.array(payload.generated_log_probs, np.float32),
                versions,
                Stop.FINISHED if finished_metadata.finish_reason == "stop" else Stop.TRUNCATED,
            )
        return RequestPayloadStageResult()

    async def _sample(self, request: Request) -> Trajectory:
        sampling = SamplingParams(
            temperature=request.temperature or 1.0,
            top_k=int(request.temperature == 0),
            seed=request.seeds[0] % 2**63,
            num_tokens_to_generate=request.max_length,
            termination_id=-1,
            stop_token_ids=[] if request.ignore_stop else list(self._stop_ids),
            return_log_probs=True,
            skip_prompt_log_probs=True,
            detokenize_generations=False,
        )
        self._staged[key := uuid.uuid4().hex] = None
        number, replied = self._client.add_request_with_id(
            request.prompt.tokens.tolist(), sampling, offload_params={"key": key}
        )
        try:
            reply = await replied
        finally:
            self._client.abort_request(number)
            sample = self._staged.pop(key)
        if sample is None:
            raise EngineError(
                f"megatron-core gave no sample of prompt {request.prompt.id}: "
                f"{reply['status']}, {reply['events'][-1:]}"
            )
        return sample

    def _run(self, work: Awaitable[None]) -> None:
        task, running = asyncio.ensure_future(work, loop=self._loop), self._engine.engine_loop_task
        with suppress(SystemExit):  # Which is what megatron-core turns any error into.
            either = asyncio.wait([task, running], return_when=asyncio.FIRST_COMPLETED)
            self._loop.run_until_complete(either)
        if running.done() or not task.done():
            task.cancel()
            cause = running.done() and (error := running.exception()) and error.__context__
            raise EngineError(f"megatron-core's engine stopped: {cause or 'see its log'}")


def _start_coordinator(requests: int) -> str:
    """Returns its address."""
    ours, theirs = multiprocessing.Pipe()
    threading.Thread(
        target=DataParallelInferenceCoordinator.entrypoint,
        args=(theirs, threading.Event(), 1, None, requests),
        kwargs={"hostname": "127.0.0.1"},
        daemon=True,
    ).start()
    if not ours.poll(_START_SECONDS):
        raise EngineError("megatron-core's coordinator did not start")
    return str(ours.recv())
