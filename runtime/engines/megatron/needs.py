"""What megatron-core's dynamic engine needs. It would find most of it out only at a request."""

from importlib.metadata import PackageNotFoundError, version

from packaging.version import Version

from runtime.config.run import ModelSettings
from runtime.errors import SettingsError
from runtime.families.base import Family
from runtime.imports import require

_FLASH_ATTENTION = {"flash-attn-4": "4.0.0b20", "flash-attn-3": "3.0.0b1", "flash-attn": "2.7.3"}
_WITH_HOOKS = "0.20.1"


def check_needs(family: Family, model: ModelSettings, device: str) -> None:
    if not _has("megatron-core", _WITH_HOOKS):
        reason = f"megatron-core {_WITH_HOOKS} or later, which has the hooks for token capture"
    elif not any(_has(*least) for least in _FLASH_ATTENTION.items()):
        reason = "one of " + ", ".join(map(">=".join, _FLASH_ATTENTION.items())) + " installed"
    elif family.makes != "text":
        reason = "a text model"
    elif device == "cpu" or model.dtype == "float32":
        reason = "a GPU and bfloat16, as FlashAttention does"
    else:
        return require("zmq", "einops")
    raise SettingsError(f"engine.kind=megatron-inference needs {reason}")


def _has(package: str, least: str) -> bool:
    try:
        return Version(version(package)) >= Version(least)
    except PackageNotFoundError:
        return False
