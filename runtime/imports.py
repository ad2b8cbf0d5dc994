"""Loads the heavy libraries quickly, and says which extra holds one that is missing."""

import gc
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

from runtime.errors import SettingsError

EXTRAS = {
    "agent": ("openai",),
    "flow": ("accelerate", "diffusers", "peft"),
    "math": ("math_verify",),
    "media": ("av",),
    "megatron-inference": ("einops", "zmq"),
    "wandb": ("wandb",),
}


@contextmanager
def without_collections() -> Iterator[None]:
    """For imports and large files, which make many objects and little garbage. It saves a third."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def freeze_libraries() -> None:
    """Takes what exists now out of Python's collections, which then are short, and so not rare."""
    gc.freeze()
    gc.collect()


@contextmanager
def naming_extras() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        for extra, modules in EXTRAS.items():
            if error.name in modules:
                raise SettingsError(
                    f"this needs {error.name}. Install Antiphon again, with its `{extra}` extra: "
                    f"pip install '.[{extra}]' in its folder, or 'antiphon-*.whl[{extra}]'."
                ) from None
        raise


def require(*modules: str) -> None:
    """Says now, without importing it, that a module which another process needs is missing."""
    with naming_extras():
        for module in modules:
            if importlib.util.find_spec(module) is None:
                raise ModuleNotFoundError(name=module)
