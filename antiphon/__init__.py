"""Reinforcement learning for generative models. Names load on first use, to start fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from antiphon.api import (
        check,
        evaluate,
        export,
        score,
        serve_down,
        serve_status,
        serve_up,
        sft,
        train,
    )
    from runtime.agents.players import Task
    from runtime.audio import Audio
    from runtime.errors import AntiphonError
    from runtime.families.base import Family
    from runtime.families.text import Text
    from runtime.rewards.base import Sample

__all__ = [
    "AntiphonError",
    "Audio",
    "Family",
    "Sample",
    "Task",
    "Text",
    "check",
    "evaluate",
    "export",
    "score",
    "serve_down",
    "serve_status",
    "serve_up",
    "sft",
    "train",
]

_HOMES = {
    "AntiphonError": "runtime.errors",
    "Audio": "runtime.audio",
    "Family": "runtime.families.base",
    "Sample": "runtime.rewards.base",
    "Task": "runtime.agents.players",
    "Text": "runtime.families.text",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'antiphon' has no attribute '{name}'")
    return getattr(import_module(_HOMES.get(name, "antiphon.api")), name)
