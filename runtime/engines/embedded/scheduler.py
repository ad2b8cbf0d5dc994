"""Continuous batching: groups join between decoding steps, and samples leave as they end."""

from collections import deque
from dataclasses import dataclass

import numpy as np

from runtime.engines.embedded.batch import Batch, Column, State, Table
from runtime.engines.embedded.sampling import random_stream
from runtime.engines.embedded.slots import Slots
from runtime.engines.threaded import Job
from runtime.errors import EngineError
from runtime.trajectory import Stop, Trajectory, Version, versions_of


@dataclass(eq=False)
class _Job(Job):
    start: int = 0

    @property
    def slots(self) -> int:
        return len(self.request.prompt.tokens) + len(self.request.seeds) * self.request.max_length


@dataclass(frozen=True)
class _Sample:
    job: _Job
    index: int
    versions: list[tuple[int, Version]]
    """From which step on each version sampled."""


class Scheduler:
    """Not thread-safe. A group reserves its longest possible length, so none is ever evicted."""

    def __init__(self, batch: Batch, rows: int, slots: int, cells: int, *, alone: bool) -> None:
        self._batch, self._rows, self._size, self._cells = batch, rows, slots, cells
        self._alone = alone
        self._slots = Slots(slots)
        self._waiting: deque[_Job] = deque()
        self._samples: list[_Sample] = []
        self._table: Table = np.zeros((0, len(Column)), np.int64)
        self._loaded = False
        self._version: Version | None = None

    @property
    def has_work(self) -> bool:
        return bool(self._samples or self._waiting)

    def add(self, arrival: Job) -> None:
        job = _Job(arrival.request, arrival.result)
        if job.slots >= self._size or len(job.request.seeds) > self._rows:
            job.settle(
                EngineError(
                    f"a group of {len(job.request.seeds)} samples needs {job.slots} cached tokens, "
                    f"and the engine holds {self._rows} samples and {self._size - 1} tokens. Raise "
                    "engine.cache_tokens, or lower rollout.group or rollout.max_length."
                )
            )
        else:
            self._waiting.append(job)

    def use(self, version: Version) -> None:
        """Goes on under new weights. Nothing that the old ones cached is read again."""
        self._version = version
        for sample, steps in zip(self._samples, self._table[:, Column.STEPS], strict=True):
            sample.versions.append((int(steps), version))
        if self._samples:
            self._batch.recompute(self._table)

    def fail(self, error: BaseException) -> None:
        for job in {*self._waiting, *(sample.job for sample in self._samples)}:
            job.settle(error)
        self._waiting.clear()
        self._samples, self._table, self._slots = [], self._table[:0], Slots(self._size)

    def advance(self, most_steps: int) -> None:
        self._admit()
        self._retire()
        if not self._samples:
            return
        if not self._loaded:
            self._batch.load(self._table)
            self._loaded = True
        left = self._table[:, Column.LIMIT] - self._table[:, Column.STEPS]
        self._table = self._batch.decode(min(most_steps, int(left.max())))
        self._retire()

    def _admit(self) -> None:
        assert self._version is not None
        tables = []
        while self._waiting and not (self._alone and self._samples):
            job = self._waiting[0]
            if job.result.cancelled():
                self._waiting.popleft()
                continue
            count = len(job.request.seeds)
            if len(self._samples) + count > self._rows or not (at := self._slots.take(job.slots)):
                break
            self._waiting.popleft().start = at
            self._samples += [_Sample(job, index, [(0, self._version)]) for index in range(count)]
            tables.append(self._place(job))
        if tables:
            self._table = np.concatenate([self._table, self._batch.begin(np.concatenate(tables))])
            self._loaded = False

    def _place(self, job: _Job) -> Table:
        request, tokens = job.request, job.request.prompt.tokens
        streams = [random_stream(seed, request.max_length, self._cells) for seed in request.seeds]
        self._batch.write_prompt(job.start, request.prompt, np.concatenate(streams))
        table = np.zeros((len(streams), len(Column)), np.int64)
        table[:, Column.PROMPT_START], table[:, Column.PROMPT_LENGTH] = job.start, len(tokens)
        table[:, Column.START] = (
            job.start + len(tokens) + np.arange(len(table)) * request.max_length
        )
        table[:, Column.STATE], table[:, Column.LIMIT] = State.RUNNING, request.max_length
        table[:, Column.MAY_STOP] = not request.ignore_stop
        table[:, Column.TEMPERATURE] = np.float64(request.temperature).view(np.int64)
        return table

    def _retire(self) -> None:
        cancelled = {job for job in {s.job for s in self._samples} if job.result.done()}
        leaves = self._table[:, Column.STATE] != State.RUNNING
        if cancelled:
            leaves |= [sample.job in cancelled for sample in self._samples]
        if not leaves.any():
            return
        table = self._table[leaves]
        leaving = [self._samples[row] for row in np.flatnonzero(leaves)]
        for sample, row, arrays in zip(leaving, table, self._batch.read(table), strict=True):
            job, steps = sample.job, row[Column.STEPS]
            versions = versions_of(sample.versions[0][1], steps)
            for first, version in sample.versions[1:]:
                versions[first:] = version
            stop = Stop.FINISHED if row[Column.STATE] == State.FINISHED else Stop.TRUNCATED
            job.done[sample.index] = Trajectory(*arrays, versions, stop)
            self._slots.give_back(int(row[Column.START]), job.request.max_length)
            if len(job.done) == len(job.request.seeds):
                self._slots.give_back(job.start, len(job.request.prompt.tokens))
                job.settle()
        self._samples = [self._samples[row] for row in np.flatnonzero(~leaves)]
        self._table, self._loaded = self._table[~leaves], False
