"""Runs a model's work off the event loop, and leaves no idle OpenMP workers behind.

Each thread that has run a torch operation keeps a team of them. Once a process has more than it
has cores, all sleep between operations instead of spinning, and a CPU decodes a third slower.
"""

import asyncio
import ctypes
from collections.abc import Callable

_PROCESS = ctypes.CDLL(None)
_SOFT_PAUSE = 1


async def in_thread[*Arguments, Result](
    work: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    def run() -> Result:
        try:
            return work(*arguments)
        finally:
            if hasattr(_PROCESS, "omp_pause_resource_all"):  # Once torch is loaded.
                _PROCESS.omp_pause_resource_all(_SOFT_PAUSE)

    return await asyncio.to_thread(run)
