"""Continuous batching: groups join between decoding steps, and samples leave as they end.

Most samples end long before their limit, so the cache is handed out as they grow. When it runs out,
the youngest group waits, and its cache is computed again when it goes on.
"""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from runtime.config.engine import whole_pages
from runtime.engines.embedded.batch import LENGTHS, STARTS, Batch, Column, State, Table
from runtime.engines.embedded.sampling import random_stream
from runtime.engines.embedded.slots import Counts, Pages, Slots
from runtime.engines.threaded import Job
from runtime.errors import EngineError
from runtime.trajectory import Stop, Trajectory, Version, versions_of

# A group joins only if all could then take this many steps, so that it is not soon put out again.
_HEADROOM = 256


@dataclass(eq=False)
class _Job(Job):
    start: int = 0
    samples: list["_Sample"] = field(default_factory=list)
    """While it waits again, its unfinished ones. `table` has their rows."""
    table: Table = field(default_factory=lambda: np.zeros((0, Column.COUNT), np.int64))

    def slots(self, steps: int | None = None) -> int:
        """That it needs for so many steps, or at its longest."""
        request = self.request
        length = min(steps or request.max_length, request.max_length)
        return whole_pages(len(request.prompt.tokens)) + len(request.seeds) * whole_pages(length)


@dataclass(frozen=True)
class _Sample:
    job: _Job
    index: int
    versions: list[tuple[int, Version]]
    """From which step on each version sampled."""


class Scheduler:
    """Not thread-safe. A group's rows are neighbours, and the oldest group's come first."""

    def __init__(
        self, batch: Batch, rows: int, slots: int, cached: int, cells: int, *, alone: bool
    ) -> None:
        self._batch, self._rows, self._cells, self._alone = batch, rows, cells, alone
        self._size, self._cached = slots, cached
        self._waiting: deque[_Job] = deque()
        self._version: Version | None = None
        self._empty()

    @property
    def has_work(self) -> bool:
        return bool(self._samples or self._waiting)

    def add(self, arrival: Job) -> None:
        job = _Job(arrival.request, arrival.result)
        if job.slots() > self._cached or len(job.request.seeds) > self._rows:
            job.settle(
                EngineError(
                    f"a group of {len(job.request.seeds)} samples needs {job.slots()} cached "
                    f"tokens, and the engine holds {self._rows} samples and {self._cached} tokens. "
                    "Raise engine.cache_tokens, or lower rollout.group or rollout.max_length."
                )
            )
        else:
            self._waiting.append(job)

    def use(self, version: Version) -> None:
        """Goes on under new weights. Nothing that the old ones cached is read again."""
        self._version = version
        if self._samples:
            self._recompute(self._samples, self._table)

    def fail(self, error: BaseException) -> None:
        for job in {*self._waiting, *(sample.job for sample in self._samples)}:
            job.settle(error)
        self._waiting.clear()
        self._empty()

    def advance(self, most_steps: int) -> None:
        # Groups arrive in bursts. The rest of one gets in before any of it decodes.
        if not self._admit() and self._samples:
            self._decode(most_steps)
        self._retire()

    def _empty(self) -> None:
        self._slots, self._pages = Slots(self._size), Pages(self._size, self._cached)
        self._samples: list[_Sample] = []
        self._table: Table = np.zeros((0, Column.COUNT), np.int64)
        self._loaded = False

    def _decode(self, most_steps: int) -> None:
        while not self._pages.can_back(*_spans(self._table, most_steps)):
            self._put_out(self._samples[-1].job)
        self._back(self._table, most_steps)
        if not self._loaded:
            self._batch.load(self._table)
            self._loaded = True
        left = self._table[:, Column.LIMIT] - self._table[:, Column.STEPS]
        self._table = self._batch.decode(min(most_steps, int(left.max())))

    def _admit(self) -> bool:
        before = len(self._samples)
        while self._waiting and not (self._alone and self._samples):
            job = self._waiting[0]
            if job.result.cancelled() and not job.samples:
                self._waiting.popleft()
                continue
            if not self._has_room_for(job):
                break
            if not job.samples:
                self._place(job)
            self._waiting.popleft()
            self._samples += job.samples
            self._table, job.samples = np.concatenate([self._table, job.table]), []
        if len(self._samples) == before:
            return False
        is_new = self._table[:, Column.STEPS] == 0
        self._back(self._table, 1)
        if len(old := before + np.flatnonzero(~is_new[before:])):
            self._recompute([self._samples[row] for row in old], self._table[old])
        if is_new.any():
            self._table[is_new] = self._batch.begin(self._table[is_new])
        self._loaded = False
        return True

    def _has_room_for(self, job: _Job) -> bool:
        """If so, it has its slots."""
        if len(self._samples) + len(job.samples or job.request.seeds) > self._rows:
            return False
        spans = _spans(np.concatenate([self._table, job.table]), _HEADROOM)
        if not self._pages.can_back(*spans, more=0 if job.samples else job.slots(_HEADROOM)):
            return False
        job.start = job.start or self._slots.take(job.slots()) or 0
        return bool(job.start)

    def _place(self, job: _Job) -> None:
        assert self._version is not None
        request, tokens = job.request, job.request.prompt.tokens
        first, room = job.start + whole_pages(len(tokens)), whole_pages(request.max_length)
        self._batch.write_prompt(job.start, request.prompt)
        streams = [random_stream(seed, room, self._cells) for seed in request.seeds]
        self._batch.write_streams(first, np.concatenate(streams))
        table = job.table = np.zeros((len(streams), Column.COUNT), np.int64)
        table[:, Column.PROMPT_START], table[:, Column.PROMPT_LENGTH] = job.start, len(tokens)
        table[:, Column.START] = first + np.arange(len(table)) * room
        table[:, Column.STATE], table[:, Column.LIMIT] = State.RUNNING, request.max_length
        table[:, Column.MAY_STOP] = not request.ignore_stop
        table[:, Column.TEMPERATURE] = np.float64(request.temperature).view(np.int64)
        job.samples = [_Sample(job, index, [(0, self._version)]) for index in range(len(table))]

    def _put_out(self, job: _Job) -> None:
        first = next(row for row, sample in enumerate(self._samples) if sample.job is job)
        self._samples, job.samples = self._samples[:first], self._samples[first:]
        self._table, job.table = self._table[:first], self._table[first:]
        self._pages.release(job.start, job.slots())
        self._waiting.appendleft(job)
        self._loaded = False

    def _back(self, table: Table, steps: int) -> None:
        if self._pages.back(*_spans(table, steps)):
            self._batch.set_pages(self._pages.table)

    def _recompute(self, samples: list[_Sample], table: Table) -> None:
        assert self._version is not None
        for sample, steps in zip(samples, table[:, Column.STEPS], strict=True):
            sample.versions.append((int(steps), self._version))
        self._batch.recompute(table)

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
            self._pages.release(int(row[Column.START]), job.request.max_length)
            if len(job.done) == len(job.request.seeds):
                self._pages.release(job.start, len(job.request.prompt.tokens))
                self._slots.give_back(job.start, job.slots())
                job.settle()
        self._samples = [self._samples[row] for row in np.flatnonzero(~leaves)]
        self._table, self._loaded = self._table[~leaves], False


def _spans(table: Table, steps: int) -> tuple[Counts, Counts]:
    """The rows' prompts and their own tokens, once they have taken `steps` more steps."""
    lengths = table[:, LENGTHS].copy()
    lengths[:, 1] = np.minimum(lengths[:, 1] + steps, table[:, Column.LIMIT])
    return table[:, STARTS], lengths
