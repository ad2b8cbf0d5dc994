"""Refuses a parallel layout that a model cannot take. It needs no megatron."""

import math

from runtime.config.train import ParallelSettings
from runtime.errors import SettingsError
from runtime.families.backbone import Backbone


def check_layout(shape: Backbone, layout: ParallelSettings) -> None:
    if layout.expert > 1 and not shape.experts:
        raise SettingsError(
            f"train.parallel.expert={layout.expert}, and the model has no experts. Use "
            "train.parallel.data instead."
        )
    for count, what, keys in (
        (shape.layers, "layers", ["pipeline"]),
        (shape.kv_heads, "key-value heads", ["tensor"]),
        (shape.heads, "attention heads", ["tensor", "context"]),
        (shape.experts, "experts", ["tensor", "expert"]),
        (0 if shape.experts else shape.ffn, "MLP units", ["tensor"]),
    ):
        if count % math.prod(getattr(layout, key) for key in keys):
            given = " x ".join(f"train.parallel.{key}={getattr(layout, key)}" for key in keys)
            sizes = [str(size) for size in range(1, min(count, 64) + 1) if count % size == 0]
            raise SettingsError(
                f"{given} does not divide the model's {count} {what}. Make it one of "
                f"{', '.join(sizes)}."
            )
