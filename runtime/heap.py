"""Keeps a process that only passes messages from growing over a long run."""

import ctypes

_EVERY_STEPS = 20


def trim_heap(step: int) -> None:
    """Ray's calls leave holes in glibc's heap, about 10 kB a step, which this hands back."""
    if step % _EVERY_STEPS == _EVERY_STEPS - 1:
        ctypes.CDLL(None).malloc_trim(0)
