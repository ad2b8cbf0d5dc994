"""A model's family, together with the engines and the trainer that can run it."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import torch

from runtime.config.run import Settings
from runtime.data.dataset import Dataset
from runtime.data.rows import Rows
from runtime.engines.base import Engine, EngineSpec
from runtime.trajectory import Ids, Trajectory

if TYPE_CHECKING:
    from runtime.agents.chat import Chat
    from runtime.export import Export
    from runtime.training.base import Learner
    from runtime.training.trainer import Trainer


class Compared(NamedTuple):
    """Two sets of weights, as a refit would send them."""

    base: Iterable[tuple[str, torch.Tensor]]
    trained: Iterable[tuple[str, torch.Tensor]]
    largest: int
    """The bytes of the largest tensor."""


class Backend(Protocol):
    """All that the driver, a replica and a trainer worker know of a model."""

    @property
    def makes(self) -> Collection[str]:
        """What its samples offer to rewards: `text`, `audio` or `frames`."""

    def files(self, *, weights: bool) -> list[Path]: ...

    def identity(self, settings: Settings) -> str:
        """Stands for all that an engine holds and a refit does not replace."""
        ...

    def check(self, settings: Settings, *, stored: bool) -> None:
        """Refuses settings that it cannot run, and with `stored` its files. Reads no tensor."""
        ...

    def describe(self, settings: Settings, longest_prompt: int, device: str) -> dict[str, Any]:
        """Its part of what `antiphon check` prints."""
        ...

    def prompts(self, rows: Rows, used: Collection[int], max_length: int) -> Dataset: ...

    def demonstrations(self, rows: Rows) -> tuple[Dataset, list[Ids]]: ...

    def chat(self) -> "Chat":
        """How an agent talks to it. Raises for a model that cannot."""
        ...

    def complete(self, datasets: list[Dataset], settings: Settings) -> None:
        """Adds to the prompts whatever takes weights to compute."""
        ...

    def engine(self, spec: EngineSpec) -> Engine: ...

    def check_sample(self, sample: Trajectory) -> None: ...

    def join(self, settings: Settings, device: torch.device, timeout: float) -> None:
        """Call on every rank, after `torch.distributed` is up and before a trainer is built."""
        ...

    def supervised_trainer(self, settings: Settings, device: torch.device) -> "Trainer": ...

    def trainer(self, settings: Settings, device: torch.device) -> "Learner": ...

    def export(self, export: "Export", folder: Path) -> None: ...

    def compared(
        self, settings: Settings, device: torch.device, trained: "Export | Path"
    ) -> Compared:
        """Takes a checkpoint, or the folder of an export."""
        ...
