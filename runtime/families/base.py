"""What the runtime must know about a kind of model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from runtime.families.backbone import Backbone, Weight
from runtime.trajectory import Ids, Mask, Output, Row

Renderer = Callable[[list[Ids]], list[Output]]


class Move(NamedTuple):
    """One step of a batch of samples, after the family's rules."""

    actions: Tensor
    """[batch, cells], with forced cells overwritten."""
    sampled: Tensor
    """[batch, cells]. False where a cell was forced."""
    memory: Tensor
    """[batch]. One integer that the rules carry to the next step; 0 at first."""
    finished: Tensor
    """[batch]."""


class Family(Protocol):
    """A policy whose step is a row of `cells` independent draws among `choices`.

    Cell c's choice a is row `c * choices + a` of the action embedding and of the head. A family
    without a `prompt_embedding` or a `head` among its weights uses the action embedding for it.
    """

    folder: Path
    backbone: Backbone
    cells: int
    choices: int
    makes: Literal["text", "audio"]
    weights: Sequence[Weight]

    def is_unused(self, name: str) -> bool:
        """Whether a checkpoint may hold this tensor although the policy has no place for it."""
        ...

    def is_frozen(self, name: str) -> bool:
        """Whether this unused tensor must be carried over into a saved model."""
        ...

    def prompt_text(self, row: Row) -> str:
        """The row's prompt as the tokenizer sees it. Raises `DataError` for a bad row."""
        ...

    def tokenize(self, texts: list[str]) -> list[list[int]]: ...

    def demonstration(self, row: Row) -> Ids:
        """The actions that a supervised row asks for, the stop included."""
        ...

    def move(self, step: Tensor, drawn: Tensor, memory: Tensor) -> Move:
        """Applies forced cells and the stop rule. It runs inside a CUDA graph: no host sync."""
        ...

    def renderer(self, device: torch.device, *, random_weights: bool) -> Renderer:
        """Loads what turns a batch of actions into text or audio."""
        ...


def sampled_cells(family: Family, actions: Ids) -> Mask:
    """The mask of a demonstration. Whether a cell is forced depends on its place alone."""
    steps = torch.arange(len(actions))
    move = family.move(steps, torch.tensor(actions, dtype=torch.long), torch.zeros_like(steps))
    return move.sampled.numpy()
