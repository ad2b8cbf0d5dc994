"""The adapter's fp32 weights, gradient and Adam state. Every rank holds them whole."""

import math
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from runtime.config.train import OptimizerSettings
from runtime.errors import RunFolderError
from runtime.families.files import save_tensors
from runtime.families.flow.loading import first_factor
from runtime.training.base import clipping

WEIGHTS_FILE, _ADAM_FILE = "adapter.safetensors", "adam.safetensors"


def read_tensors(file: Path) -> dict[str, Tensor]:
    try:
        return load_file(file)
    except (OSError, SafetensorError) as error:
        raise RunFolderError(f"cannot read {file}: {error}") from None


def learning_rate(settings: OptimizerSettings, step: int, steps: int) -> float:
    if step < (warmup := settings.warmup_steps):
        return settings.lr * (step + 1) / (warmup + 1)
    done = min((step - warmup) / max(steps - warmup, 1), 1)
    left = {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return settings.lr * left[settings.schedule]


class Adapter:
    """The model computes with rounded copies, `factors`, which small updates would not move."""

    def __init__(
        self, factors: Mapping[str, nn.Parameter], settings: OptimizerSettings, seed: int
    ) -> None:
        self.factors, self._settings = factors, settings
        first = [first_factor(name, factor.shape, seed) for name, factor in factors.items()]
        self._flat = nn.utils.parameters_to_vector(first).to(next(iter(factors.values())).device)
        self.gradient = self._flat.grad = torch.zeros_like(self._flat)
        self._weights = self._views(self._flat)
        self._adam = torch.optim.AdamW(
            [self._flat], betas=settings.betas, weight_decay=settings.weight_decay, eps=_EPSILON
        )
        for name, total in self._views(self.gradient).items():
            factors[name].register_post_accumulate_grad_hook(lambda f, t=total: _move_grad(f, t))
        self._round()

    def update(self, count: float, lr: float) -> float:
        norm = float(self.gradient.norm()) / count
        self.gradient *= clipping(norm, self._settings.max_grad_norm) / count
        self._adam.param_groups[0]["lr"] = lr
        self._adam.step()
        self.gradient.zero_()
        self._round()
        return norm

    def save(self, folder: Path) -> None:
        save_tensors({n: w.cpu().clone() for n, w in self._weights.items()}, folder / WEIGHTS_FILE)
        save_tensors(dict(self._adam.state[self._flat]), folder / _ADAM_FILE)

    def load(self, folder: Path) -> None:
        stored = read_tensors(folder / WEIGHTS_FILE)
        for name, weight in self._weights.items():
            weight.copy_(stored[name])
        state = {0: read_tensors(folder / _ADAM_FILE)}
        self._adam.load_state_dict(self._adam.state_dict() | {"state": state})
        self._round()

    def _views(self, flat: Tensor) -> dict[str, Tensor]:
        pieces = flat.split([factor.numel() for factor in self.factors.values()])
        return {n: p.view_as(f) for (n, f), p in zip(self.factors.items(), pieces, strict=True)}

    @torch.no_grad()
    def _round(self) -> None:
        for name, factor in self.factors.items():
            factor.copy_(self._weights[name])


# The gradient of a mean over a large latent is so small that the usual 1e-8 would swamp it.
_EPSILON = 1e-15


def _move_grad(factor: Tensor, total: Tensor) -> None:
    assert factor.grad is not None
    total += factor.grad
    factor.grad = None
