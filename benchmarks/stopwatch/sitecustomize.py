"""Logs the wall and CPU seconds of each call of one function, which must never overlap itself.

Python imports this in every process of a run that has this folder on its PYTHONPATH.
"""

import os
import sys
import time
from functools import partial
from types import CodeType

_FILE, _WATCHED = os.environ["STOPWATCH_FILE"], os.environ["STOPWATCH_FUNCTION"]
_began: list[float] = []


def _click(is_end: bool, code: CodeType, *_: object) -> object:
    if code.co_qualname != _WATCHED:
        return sys.monitoring.DISABLE
    now = time.monotonic(), time.thread_time()
    if is_end:
        with open(_FILE, "a") as file:
            print(*(end - start for start, end in zip(_began, now, strict=True)), file=file)
    _began[:] = now
    return None


_TOOL, _EVENTS = 4, sys.monitoring.events
sys.monitoring.use_tool_id(_TOOL, "stopwatch")
sys.monitoring.register_callback(_TOOL, _EVENTS.PY_START, partial(_click, False))
sys.monitoring.register_callback(_TOOL, _EVENTS.PY_RETURN, partial(_click, True))
sys.monitoring.set_events(_TOOL, _EVENTS.PY_START | _EVENTS.PY_RETURN)
