"""LoRA on a sharded model.

The forward pass uses the merged, rounded weight: the very tensor that the engines are sent. Adding
the adapter's output apart would keep updates that bfloat16 rounds away in the engine. The factors
are small, so each tensor rank holds them whole and uses its own slice.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from runtime.config.train import LoraSettings
from runtime.families.backbone import Weight
from runtime.families.lora import adapters, merge
from runtime.training.model import PolicyModel
from runtime.training.shards import Part, Shards


class Lora:
    def __init__(self, model: PolicyModel, shards: Shards, settings: LoraSettings) -> None:
        self._settings, self._is_on = settings, True
        self._factors: dict[str, list[Tensor]] = {}
        self.parts: list[Part] = []
        fused: dict[str, list[Part]] = defaultdict(list)
        own = (part.weight for part in shards.parts.values())
        for name, pair in adapters(own, settings.rank).items():
            base = shards.parts[name]
            fused[shards.path(base.weight).removesuffix(".weight")].append(base)
            self._factors[name] = [_new_factor(weight, base.parameter.device) for weight in pair]
            self.parts += [
                Part(weight, factor, (1, *weight.matrix), is_copy=model.tp_group.rank() > 0)
                for weight, factor in zip(pair, self._factors[name], strict=True)
            ]
        model.requires_grad_(False)
        model.adapters = torch.nn.ParameterList(part.parameter for part in self.parts)
        for path, parts in fused.items():
            model.get_submodule(path).adapted = partial(self._fuse, parts)

    def merged(self, part: Part) -> Tensor:
        base = part.within(part.parameter)
        if part.weight.name not in self._factors:
            return base
        (a, b), (rows, columns) = self._factors[part.weight.name], part.block
        return merge(base, a[:, columns], b[rows], self._settings)

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    def _fuse(self, parts: list[Part]) -> Tensor:
        if not self._is_on:
            return parts[0].parameter
        return torch.cat([self.merged(part) for part in parts], dim=1).flatten(0, 1)


def _new_factor(weight: Weight, device: torch.device) -> Tensor:
    """As in peft, B starts at zero. A has a stream of its own, the same under every layout."""
    values = torch.zeros(weight.shape)
    if weight.name.endswith("lora_A.weight"):
        stream = torch.Generator().manual_seed(zlib.crc32(weight.name.encode()))
        bound = weight.shape[1] ** -0.5
        values.uniform_(-bound, bound, generator=stream)
    factor = torch.nn.Parameter(values.to(device))
    vars(factor)["sequence_parallel"] = True  # Megatron then sums the tensor ranks' gradients.
    return factor
