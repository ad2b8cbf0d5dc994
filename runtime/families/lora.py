"""Which tensors LoRA adapts, what the adapters are called, and how they merge."""

import dataclasses
from collections.abc import Iterable

from torch import Tensor

from runtime.config.train import LoraSettings
from runtime.families.backbone import Weight

_ADAPTED = ("query", "key", "value", "out", "gate", "up", "down")


def adapters(weights: Iterable[Weight], rank: int) -> dict[str, tuple[Weight, Weight]]:
    """The factors A and B of each projection, under peft's names. Experts get none."""

    def factor(weight: Weight, letter: str, *shape: int) -> Weight:
        name = f"{weight.name.removesuffix('.weight')}.lora_{letter}.weight"
        return dataclasses.replace(weight, name=name, shape=shape)

    return {
        w.name: (factor(w, "A", rank, w.shape[1]), factor(w, "B", w.shape[0], rank))
        for w in weights
        if w.role in _ADAPTED
    }


def merge(base: Tensor, a: Tensor, b: Tensor, settings: LoraSettings) -> Tensor:
    """Adds in the factors' fp32, and rounds once."""
    return (base + ((b * (settings.alpha / settings.rank)) @ a).view(base.shape)).to(base.dtype)
