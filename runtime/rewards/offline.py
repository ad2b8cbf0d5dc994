"""Scores ready-made rows from a file, with no cluster."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path
from typing import Any

from runtime.audio import Audio
from runtime.config.run import Settings
from runtime.data.rows import read_rows
from runtime.errors import DataError, SettingsError
from runtime.pictures import Image, Video
from runtime.rewards.base import Reward, Sample
from runtime.rewards.combine import combine
from runtime.trajectory import Output, Row, Score

_ROWS_AT_ONCE = 64
_MEDIA: dict[str, Callable[[Path], Any]] = {
    "audio": Audio.read,
    "image": lambda file: Image(file.read_bytes()),
    "video": lambda file: Video(file.read_bytes()),
}


def score_file(settings: Settings, file: Path) -> Iterator[dict[str, Any]]:
    """Every row is checked before a model loads. Media paths are relative to the file."""
    if not settings.rewards:
        raise SettingsError("rewards: the recipe has none")
    for reward in settings.rewards:
        reward.check()
    rows = read_rows(file, settings.data.column, settings.data.media)
    for place, row in rows.items():
        with place:
            _check(row, {reward.needs for reward in settings.rewards})
            for reward in settings.rewards:
                reward.check_row(row["prompt"], row)
    device = "cpu"
    if settings.device != "cpu" and any(reward.uses_model for reward in settings.rewards):
        import torch

        device = "cuda" if torch.cuda.is_available() else "cpu"
    rewards = [reward.build(device, settings.deterministic) for reward in settings.rewards]
    with asyncio.Runner() as runner:
        for places in batched(rows, _ROWS_AT_ONCE):
            samples = [_sample(rows[place]) for place in places]
            scores = combine(settings.rewards, runner.run(_score(rewards, samples)))
            for place, score in zip(places, scores, strict=True):
                failure = {"failure": score.failure} if score.failure else {}
                yield {"line": place.number, "reward": score.reward, **failure, **score.details}


def _check(row: Row, needs: set[str | None]) -> None:
    media = _media_of(row)
    if not (media or "completion" in row):
        raise DataError("the row needs a `completion`, or an `audio`, `image` or `video` path")
    if ("text" in needs or "completion" in row) and not isinstance(row.get("completion"), str):
        raise DataError("the row needs a `completion` text")
    if "frames" in needs and not {"image", "video"} & media.keys():
        raise DataError("the row needs an `image` or a `video` path")
    for key, path in media.items():
        if not isinstance(path, str):
            raise DataError(f"`{key}` must be a path")
        if not Path(path).is_file():
            raise DataError(f"there is no file {path}")
    if "audio" in needs and "audio" not in media and not _sample(row).audio:
        raise DataError("the row needs an `audio` path, or a `video` with sound")


def _media_of(row: Row) -> dict[str, Any]:
    return {key: row[key] for key in _MEDIA if row.get(key) not in (None, "")}


def _sample(row: Row) -> Sample:
    media = {key: _MEDIA[key](Path(path)) for key, path in _media_of(row).items()}
    if "video" in media and "audio" not in media:
        sound = Audio.decode(media["video"].data)
        media["audio"] = sound if sound.data else None
    return Sample.of(row, Output(row.get("completion"), **media))


async def _score(rewards: Sequence[Reward], samples: list[Sample]) -> list[list[Score]]:
    return await asyncio.gather(*(reward.score(samples) for reward in rewards))
