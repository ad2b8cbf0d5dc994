"""Stops a process at a chosen point, so that `chaos.py` can kill something exactly then.

Python imports this in every process of a run that has this folder on its PYTHONPATH.
"""

import os
import sys
import time
from contextlib import suppress
from functools import partial
from types import CodeType

_FOLDER, _WATCHED = os.environ["TRIPWIRE_FOLDER"], os.environ["TRIPWIRE_FUNCTIONS"].split()


def _trip(moment: str, code: CodeType, *_: object) -> object:
    if code.co_qualname not in _WATCHED:
        return sys.monitoring.DISABLE
    reached = f"{_FOLDER}/reached"
    with suppress(FileNotFoundError):
        os.rename(f"{_FOLDER}/{moment} {code.co_qualname}", reached)
        while os.path.exists(reached):
            time.sleep(0.01)
    return None


_TOOL, _EVENTS = 4, sys.monitoring.events
sys.monitoring.use_tool_id(_TOOL, "tripwires")
sys.monitoring.register_callback(_TOOL, _EVENTS.PY_START, partial(_trip, "before"))
sys.monitoring.register_callback(_TOOL, _EVENTS.PY_RETURN, partial(_trip, "after"))
sys.monitoring.set_events(_TOOL, _EVENTS.PY_START | _EVENTS.PY_RETURN)
