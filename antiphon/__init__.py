"""Reinforcement learning for generative models. Names load on first use, to start fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from antiphon.api import check, export, score, serve_down, serve_status, serve_up, sft, train
    from runtime.audio import Audio
    from runtime.errors import AntiphonError
    from runtime.rewards.base import Sample

__all__ = [
    "AntiphonError",
    "Audio",
    "Sample",
    "check",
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
    "Sample": "runtime.rewards.base",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'antiphon' has no attribute '{name}'")
    return getattr(import_module(_HOMES.get(name, "antiphon.api")), name)
