"""The KV cache as virtual memory.

A group takes a run of slots for its longest possible length, which costs almost nothing. Only the
slots that it comes to use are backed by pages of the cache.
"""

import bisect

import numpy as np
from numpy.typing import NDArray

from runtime.config.engine import PAGE

Counts = NDArray[np.int64]


class Slots:
    """First fit. The first page is never handed out: rows that only pad write there."""

    def __init__(self, count: int) -> None:
        self._free = [(PAGE, PAGE + count)]

    def take(self, count: int) -> int | None:
        for index, (start, end) in enumerate(self._free):
            if end - start >= count:
                self._free[index : index + 1] = [(start + count, end)] * (end - start > count)
                return start
        return None

    def give_back(self, start: int, count: int) -> None:
        end = start + count
        low = high = bisect.bisect(self._free, (start, end))
        if low and self._free[low - 1][1] == start:
            low -= 1
            start = self._free[low][0]
        if high < len(self._free) and self._free[high][0] == end:
            end = self._free[high][1]
            high += 1
        self._free[low:high] = [(start, end)]


class Pages:
    """Takes spans as their first slots, which begin a page, and their lengths."""

    def __init__(self, slots: int, cached: int) -> None:
        self.table = np.zeros(1 + slots // PAGE, np.int32)
        """Where in the cache each page of slots is, or 0."""
        self._free = list(range(1, 1 + cached // PAGE))

    def can_back(self, starts: Counts, lengths: Counts, more: int = 0) -> bool:
        """Whether there are pages for these spans, and for `more` slots besides."""
        return len(self._unbacked(starts, lengths)) + more // PAGE <= len(self._free)

    def back(self, starts: Counts, lengths: Counts) -> bool:
        """Returns whether the table changed."""
        unbacked = self._unbacked(starts, lengths)
        self.table[unbacked] = [self._free.pop() for _ in unbacked]
        return bool(len(unbacked))

    def release(self, start: int, length: int) -> None:
        held = self.table[start // PAGE : -(-(start + length) // PAGE)]
        self._free += held[held > 0].tolist()
        held[:] = 0

    def _unbacked(self, starts: Counts, lengths: Counts) -> Counts:
        counts = -(-lengths.ravel() // PAGE)
        pages = np.repeat(starts.ravel() // PAGE, counts) + count_within(counts)
        return np.unique(pages[self.table[pages] == 0])


def count_within(counts: Counts) -> Counts:
    """For counts of 2 and 3, returns 0, 1, 0, 1, 2."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
