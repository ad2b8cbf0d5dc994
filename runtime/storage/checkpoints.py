"""A run's checkpoints: committed whole, checked before use, and pruned."""

import json
import math
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from runtime.errors import RunFolderError
from runtime.storage import durable
from runtime.storage.ledger import step_folders, step_name

_FORMAT = 1
_MANIFEST = "checkpoint.json"
_PIECE_BYTES = 2**26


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
        files = {
            str(f.relative_to(filled)): _checksums(f) for f in filled.rglob("*") if f.is_file()
        }
        manifest = {"format": _FORMAT, "step": step, "crc32": files}
        self._desk.write_file(filled / _MANIFEST, json.dumps(manifest).encode())
        self._desk.commit_folder(filled, self.path(step))

    def prune(self, keep: int, rewards: Mapping[int, float]) -> None:
        """Keeps the newest ones, and the best."""
        best = self.best(rewards)
        for step in self.steps[:-keep]:
            if step != best:
                durable.remove_folder(self.path(step))

    def damage(self, step: int) -> str | None:
        """Names a file that is not as it was written. It reads the whole checkpoint."""
        file = self.path(step) / _MANIFEST
        try:
            manifest = json.loads(file.read_bytes())
            if manifest["format"] != _FORMAT:
                raise RunFolderError(f"{file.parent} needs a newer version of Antiphon")
            for name, expected in manifest["crc32"].items():
                if _checksums(file := self.path(step) / name) != expected:
                    return f"{file} is truncated or corrupt"
        except (OSError, ValueError, KeyError, TypeError):
            return f"{file} is missing or unreadable"
        return None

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


def _checksums(file: Path) -> list[int]:
    """One for each piece, so that threads can share a file of many gigabytes."""
    with ThreadPoolExecutor() as threads:
        starts = range(0, file.stat().st_size, _PIECE_BYTES)
        return list(threads.map(partial(_checksum, file), starts))


def _checksum(file: Path, start: int) -> int:
    with file.open("rb") as content:
        content.seek(start)
        return zlib.crc32(content.read(_PIECE_BYTES))
