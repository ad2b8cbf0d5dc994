"""What the driver hands to the Ray Train workers."""

from dataclasses import dataclass
from typing import Any

from runtime.config.run import Settings
from runtime.data.dataset import Dataset
from runtime.storage.run_folder import RunFolder
from runtime.trajectory import Ids, Version


@dataclass(frozen=True)
class Reinforcement:
    start: Version
    rollouts: Any
    weight_sync: Any


@dataclass(frozen=True)
class Job:
    settings: Settings
    folder: RunFolder
    device: str
    demonstrations: tuple[Dataset, list[Ids]] | None
    """For the warm start, if that is still to do."""
    reinforcement: Reinforcement | None
