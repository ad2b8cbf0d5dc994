"""Runs groups one after another, so that none is ever padded."""

from collections import deque
from collections.abc import Callable, Generator

import torch

from runtime.engines.base import Request
from runtime.engines.threaded import Job
from runtime.errors import EngineError
from runtime.trajectory import Trajectory, Version

type Paced[T] = Generator[None, None, T]
"""Work that yields wherever a refit may take its turn."""


class GroupQueue:
    def __init__(
        self, sample: Callable[[Request, Callable[[], Version]], Paced[list[Trajectory]]]
    ) -> None:
        self._sample = sample
        self._jobs: deque[tuple[Job, Paced[list[Trajectory]]]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._jobs)

    def add(self, job: Job) -> None:
        self._jobs.append((job, self._sample(job.request, lambda: self._version)))

    def use(self, version: Version) -> None:
        self._version = version

    @torch.no_grad()
    def advance(self, steps: int) -> None:
        """A denoising step is long, so it takes one, whatever `steps` allows."""
        if not self._jobs:
            return
        job, work = self._jobs[0]
        try:
            if not job.result.cancelled():
                next(work)
                return
        except StopIteration as finished:
            job.done = dict(enumerate(finished.value))
        except torch.OutOfMemoryError:
            raise EngineError(
                "the engine ran out of GPU memory. Lower flow.batch, or the picture's size."
            ) from None
        self._jobs.popleft()
        job.settle()

    def fail(self, error: BaseException) -> None:
        while self._jobs:
            self._jobs.popleft()[0].settle(error)
