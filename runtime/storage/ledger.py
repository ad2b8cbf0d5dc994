"""Scored groups on disk. A group's media is written first, and its own file, the seal, last."""

import dataclasses
import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from runtime.errors import RunFolderError
from runtime.storage.durable import flush, write_file
from runtime.trajectory import Group, Output, Prompt, Score, Stop, Trajectory

FORMAT = 1
_ARRAYS = ("actions", "mask", "logprobs", "versions")


def step_name(step: int) -> str:
    return f"step-{step:06d}"


def step_folders(parent: Path) -> dict[int, Path]:
    found = {p.name.removeprefix("step-"): p for p in parent.glob("step-*")}
    return dict(sorted((int(step), path) for step, path in found.items() if step.isdecimal()))


def store_media(output: Path, stem: str, samples: Sequence[Trajectory]) -> tuple[Trajectory, ...]:
    """Writes the samples' media under `output`, and returns them with its path in its place."""
    stored = []
    for index, sample in enumerate(samples):
        made = sample.output
        kinds = {"mp4": made.video, "png": made.image, "wav": made.audio}
        if suffix := next((suffix for suffix, media in kinds.items() if media), None):
            path, media = f"{stem}-{index}.{suffix}", kinds[suffix]
            assert media
            write_file(output / path, media.data)
            sample = dataclasses.replace(sample, output=Output(made.text, media=path))
        stored.append(sample)
    return tuple(stored)


class Ledger:
    def __init__(self, output: Path) -> None:
        self._output, self._folder = output, output / "ledger"
        self._media_sizes: dict[Path, int] = {}

    @property
    def is_empty(self) -> bool:
        return not step_folders(self._folder)

    def seal(self, group: Group) -> Group:
        """Makes the group durable, and returns it without its media."""
        stem = f"media/{step_name(group.step)}/{group.slot}"
        samples = store_media(self._output, stem, group.samples)
        arrays = {name: np.concatenate([getattr(s, name) for s in samples]) for name in _ARRAYS}
        distinct = {id(array): array for s in samples for array in s.context.values()}
        places = {key: f"context/{place}" for place, key in enumerate(distinct)}
        arrays |= {places[key]: np.ascontiguousarray(array) for key, array in distinct.items()}
        record = {
            "format": FORMAT,
            "prompt": group.prompt.id,
            "samples": [
                {"steps": len(s), "stop": s.stop, "text": s.output.text, "media": s.output.media}
                | ({"context": {k: places[id(a)] for k, a in s.context.items()}} if places else {})
                for s in samples
            ],
            "scores": [dataclasses.asdict(score) for score in group.scores],
        }
        content = save(arrays, metadata={"group": json.dumps(record)})
        write_file(self._file(group.step, group.slot), content, replace=False)
        return dataclasses.replace(group, samples=samples)

    def find(self, step: int, slot: int, prompts: Callable[[int], Prompt]) -> Group | None:
        file = self._file(step, slot)
        if not file.exists():
            return None
        try:
            with safe_open(file, "np") as stored:
                record = json.loads(stored.metadata()["group"])
                if record["format"] != FORMAT:
                    raise RunFolderError(f"{file} was written by a newer version of Antiphon")
                cuts = np.cumsum([sample["steps"] for sample in record["samples"]])[:-1]
                arrays = [np.split(stored.get_tensor(name), cuts) for name in _ARRAYS]
                rest = {name: stored.get_tensor(name) for name in {*stored.keys()} - {*_ARRAYS}}
                contexts = [
                    {key: rest[place] for key, place in sample.get("context", {}).items()}
                    for sample in record["samples"]
                ]
        except (SafetensorError, ValueError, KeyError) as error:
            raise RunFolderError(
                f"{file} is damaged ({error}). Delete it, and its prompt is sampled again."
            ) from None
        samples = tuple(
            Trajectory(a, m, lp, v, Stop(s["stop"]), Output(s["text"], media=s["media"]), c)
            for a, m, lp, v, s, c in zip(*arrays, record["samples"], contexts, strict=True)
        )
        scores = tuple(Score(**score) for score in record["scores"])
        return Group(step, slot, prompts(record["prompt"]), samples, scores)

    def begin_incarnation(self, restored: int, prompts: Callable[[int], Prompt]) -> int:
        """Sets aside what weights past the restored step sampled, and numbers this start.

        Every start does so before it trains, so a version up to `restored` that is left in the
        ledger always names weights in the surviving history.
        """
        incarnation = len(list(self._folder.glob("start-*.json")))
        for step, folder in step_folders(self._folder).items():
            for file in list(folder.glob("*.group")) if step > restored else ():
                group = self.find(step, int(file.stem), prompts)
                if group is not None and group.weight_steps[1] > restored:
                    file.rename(file.with_suffix(f".superseded-{incarnation}"))
                    flush(folder)
        record = json.dumps({"format": FORMAT, "restored_step": restored})
        write_file(self._folder / f"start-{incarnation}.json", record.encode(), replace=False)
        return incarnation

    def forget_before(self, step: int) -> None:
        for earlier, folder in step_folders(self._folder).items():
            if earlier < step:
                shutil.rmtree(folder)

    def trim_media(self, step: int, megabytes: float) -> None:
        """Keeps as many of the newest steps' media as fit. Steps after `step` are in flight."""
        room = megabytes * 2**20
        for at, folder in reversed(step_folders(self._output / "media").items()):
            if at <= step:
                if folder not in self._media_sizes:
                    self._media_sizes[folder] = sum(f.stat().st_size for f in folder.iterdir())
                if (room := room - self._media_sizes[folder]) < 0:
                    shutil.rmtree(folder)

    def _file(self, step: int, slot: int) -> Path:
        return self._folder / step_name(step) / f"{slot}.group"
