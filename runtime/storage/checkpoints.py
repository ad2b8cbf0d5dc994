"""A run's checkpoints: committed whole, checked before use, and pruned."""

import math
import shutil
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path

from runtime.errors import RunFolderError
from runtime.storage import durable
from runtime.storage.checksums import find_damage, write_manifest
from runtime.storage.ledger import step_folders, step_name

_MANIFEST = "checkpoint.json"


class Checkpoints:
    def __init__(self, folder: Path, desk: durable.Desk) -> None:
        self._folder, self._desk = folder, desk

    def path(self, step: int) -> Path:
        return self._folder / step_name(step)

    @property
    def steps(self) -> list[int]:
        return list(step_folders(self._folder))

    def best(self, rewards: Mapping[int, float]) -> int:
        """Takes held-out rewards by step. A tie, or having none, gives the newest."""
        return max(reversed(self.steps), key=lambda step: rewards.get(step, -math.inf))

    def commit(self, filled: Path, step: int) -> None:
        write_manifest(filled / _MANIFEST, self._desk, step=step)
        self._desk.commit_folder(filled, self.path(step))

    def prune(self, keep: int, rewards: Mapping[int, float]) -> None:
        """Keeps the newest ones, and the best."""
        best = self.best(rewards)
        for step in self.steps[:-keep]:
            if step != best:
                durable.remove_folder(self.path(step))

    def damage(self, step: int) -> str | None:
        """Names a file that is not as it was written. It reads the whole checkpoint."""
        return find_damage(self.path(step) / _MANIFEST)

    def set_aside_damaged(self) -> Iterator[str]:
        """Leaves a sound checkpoint as the newest, and yields a line for each that it passed."""
        for leftover in self._folder.glob(f"*{durable.PARTIAL}"):
            shutil.rmtree(leftover)
        damaged = {}
        for step in reversed(self.steps):
            if not (problem := self.damage(step)):
                break
            damaged[step] = problem
        if damaged and len(damaged) == len(self.steps):
            raise RunFolderError(
                f"{'; '.join(damaged.values())}. No sound checkpoint is left: restore one, or "
                "choose another `output`."
            )
        for step, problem in damaged.items():
            aside = self.path(step).with_suffix(f".damaged-{uuid.uuid4().hex[:6]}")
            yield f"{problem}; moved to {self.path(step).rename(aside).name}"
