"""Hands out runs of KV cache slots."""

import bisect


class Slots:
    """First fit. Slot 0 is never handed out: rows that have ended or only pad write there."""

    def __init__(self, count: int) -> None:
        self._free = [(1, count)]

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
