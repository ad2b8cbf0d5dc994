"""Scored groups on disk. A group's media is written first, and its own file, the seal, last."""

import dataclasses
import json
import shutil
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import starmap
from pathlib import Path
from typing import Any, NamedTuple

from runtime.paths import exists
from runtime.storage import group_file
from runtime.storage.durable import Desk, flush
from runtime.storage.staging import Staging
from runtime.trajectory import Group, Output, Prompt, Trajectory

# Each file waits for the disk twice.
_WRITERS = 8


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def step_folders(parent: Path) -> dict[int, Path]:
    found = {p.name.removeprefix("step-"): p for p in parent.glob("step-*")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


class Entry(NamedTuple):
    """What one seal stands for: a group, or with `sibling` one of an agent's attempts at it."""

    step: int
    slot: int
    draw: int = 0
    """Which of the slot's prompts it is. Later ones replace the first."""
    sibling: int | None = None

    @property
    def stem(self) -> str:
        draw = f"r{self.draw}" if self.draw else ""
        sibling = "" if self.sibling is None else f"s{self.sibling}"
        return f"{step_name(self.step)}/{self.slot}{draw}{sibling}"


class Ledger:
    def __init__(self, output: Path, desk: Desk) -> None:
        self._output, self._folder, self._desk = output, output / "ledger", desk
        self._media_sizes: dict[Path, int] = {}

    @property
    def is_empty(self) -> bool:
        return not any(self._folder.glob("step-*/*.group"))

    def staging(self, step: int) -> Staging:
        """Where the calls of that step's agents wait for their seal."""
        return Staging(self._folder / step_name(step) / "staged", self._desk)

    def seal(self, entry: Entry, group: Group, manifest: Sequence[Mapping[str, Any]] = ()) -> Group:
        """Makes the group durable, and returns it without its media. The first seal wins."""
        if not exists(self._file(entry)):
            group = self.store_media(f"media/{entry.stem}", group)
            about = {"prompt": group.prompt.id, "manifest": manifest}
            content = group_file.encode(group.samples, group.scores, about)
            with suppress(FileExistsError):
                self._desk.write_file(self._file(entry), content, replace=False)
                return group
        return Group(entry.step, entry.slot, group.prompt, *group_file.read(self._file(entry)))

    def find(self, entry: Entry, prompt: Prompt) -> Group | None:
        if not exists(file := self._file(entry)):
            return None
        return Group(entry.step, entry.slot, prompt, *group_file.read(file))

    def store_media(self, stem: str, group: Group) -> Group:
        """Writes the samples' media, and returns the group with its paths in its place."""
        files: dict[Path, bytes] = {}

        def without_media(index: int, sample: Trajectory) -> Trajectory:
            made = sample.output
            for suffix, media in (("mp4", made.video), ("png", made.image), ("wav", made.audio)):
                if media:
                    files[self._output / (path := f"{stem}-{index}.{suffix}")] = media.data
                    return dataclasses.replace(sample, output=Output(made.text, media=path))
            return sample

        samples = tuple(starmap(without_media, enumerate(group.samples)))
        with ThreadPoolExecutor(_WRITERS) as threads:
            list(threads.map(self._desk.write_file, files, files.values()))
        return dataclasses.replace(group, samples=samples)

    def begin_incarnation(self, restored: int) -> int:
        """Sets aside what weights past the restored step sampled, and numbers this start.

        Every start does so before it trains, so a version up to `restored` that is left in the
        ledger always names weights in the surviving history.
        """
        incarnation = len(list(self._folder.glob("start-*.json")))
        for step, folder in step_folders(self._folder).items():
            shutil.rmtree(folder / "staged", ignore_errors=True)
            for file in list(folder.glob("*.group")) if step > restored else ():
                if any(s.versions[:, 1].max() > restored for s in group_file.read(file)[0]):
                    file.rename(file.with_suffix(f".superseded-{incarnation}"))
                    flush(folder)
        record = json.dumps({"format": group_file.FORMAT, "restored_step": restored}).encode()
        self._desk.write_file(self._folder / f"start-{incarnation}.json", record, replace=False)
        return incarnation

    def forget_before(self, step: int) -> None:
        for earlier, folder in step_folders(self._folder).items():
            if earlier < step:
                # A call that was given up may still be staging there.
                shutil.rmtree(folder, ignore_errors=True)

    def trim_media(self, step: int, megabytes: float) -> None:
        """Keeps as many of the newest steps' media as fit. Steps after `step` are in flight."""
        room = megabytes * 2**20
        for at, folder in reversed(step_folders(self._output / "media").items()):
            if at <= step:
                if folder not in self._media_sizes:
                    self._media_sizes[folder] = sum(f.stat().st_size for f in folder.iterdir())
                if (room := room - self._media_sizes[folder]) < 0:
                    shutil.rmtree(folder)
                    del self._media_sizes[folder]

    def _file(self, entry: Entry) -> Path:
        return self._folder / f"{entry.stem}.group"
