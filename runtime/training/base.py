"""What the training loop asks of a trainer."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from runtime.devices import Movable
from runtime.errors import TrainingError
from runtime.training.packing import Branch, Tree
from runtime.trajectory import Floats


@dataclass(frozen=True)
class Scored(Branch):
    columns: Floats
    """[steps, 5]: sampler log-probability, advantage, weight in the loss, cells, staleness."""
    context: Mapping[str, Floats]


class MicroBatch(Protocol):
    @property
    def branches(self) -> Sequence[Scored]:
        """Its log-probabilities are those of their steps, in order."""


class Placed(Protocol):
    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...


class Learner(Movable, Protocol):
    """One rank. All ranks make the same calls; gradients are sums until `update` divides them.

    After `leave` it can still `save`, and give its `weights`.
    """

    has_exact_kl: bool
    """Whether it hands `loss` each step's KL to the starting model, as a third argument."""

    @property
    def spec(self) -> Placed: ...

    @property
    def lr(self) -> float: ...

    def pack(self, trees: Sequence[Tree[Scored]]) -> Sequence[MicroBatch]: ...

    def logprobs(
        self, packs: Sequence[Any], temperature: float, *, reference: bool = False
    ) -> list[Tensor]: ...

    def accumulate(
        self, packs: Sequence[Any], temperature: float, loss: Callable[..., Tensor]
    ) -> None: ...

    def reduce(self) -> None: ...

    def update(self, count: float) -> float: ...

    def end_step(self) -> None: ...

    def gather[T](self, value: T) -> list[T]: ...

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """What a refit sends."""
        ...

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path, step: int) -> None: ...


def clipping(norm: float, largest: float) -> float:
    """The factor that keeps a gradient's norm within `largest`."""
    if not math.isfinite(norm):
        raise TrainingError(
            f"the gradient's norm is {norm}, so it was not applied. Lower train.lr, or check "
            "the starting weights."
        )
    return largest / max(norm, largest)
