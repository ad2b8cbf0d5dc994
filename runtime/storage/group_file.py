"""The bytes of a sealed group: its arrays in safetensors, and the rest as their metadata."""

import json
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from runtime.errors import RunFolderError
from runtime.trajectory import Output, Score, Stop, Trajectory

FORMAT = 1
_BY_STEP = ("actions", "mask", "logprobs", "versions")


def encode(
    samples: Sequence[Trajectory], scores: Sequence[Score], about: Mapping[str, Any]
) -> bytes:
    """`about` is kept for people who look into the file."""
    arrays = {name: np.concatenate([getattr(s, name) for s in samples]) for name in _BY_STEP}
    names: dict[int, str] = {}

    def kept_once(array: NDArray[Any]) -> str:
        name = names.setdefault(id(array), f"shared/{len(names)}")
        arrays[name] = np.ascontiguousarray(array)
        return name

    record = {
        "format": FORMAT,
        **about,
        "samples": [
            {
                "steps": len(sample),
                "stop": sample.stop,
                "output": {k: getattr(sample.output, k) for k in ("text", "media", "messages")},
                "context": {key: kept_once(array) for key, array in sample.context.items()},
                "parents": None if sample.parents is None else kept_once(sample.parents),
            }
            for sample in samples
        ],
        "scores": [vars(score) for score in scores],
    }
    text = json.dumps(record)
    return save(arrays, metadata={"group": text, "crc32": _checksum(text, arrays)})


def read(file: Path) -> tuple[tuple[Trajectory, ...], tuple[Score, ...]]:
    try:
        with safe_open(file, "np") as stored:
            text, checksum = (stored.metadata()[key] for key in ("group", "crc32"))
            arrays = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
        if (record := json.loads(text))["format"] != FORMAT:
            raise RunFolderError(f"{file} was written by a newer version of Antiphon")
        if _checksum(text, arrays) != checksum:
            raise ValueError("its checksum differs")
    except (SafetensorError, ValueError, KeyError) as error:
        raise RunFolderError(
            f"{file} is damaged ({error}). Delete it, and its prompt is sampled again."
        ) from None
    cuts = np.cumsum([sample["steps"] for sample in record["samples"]])[:-1]
    parts = zip(*(np.split(arrays[name], cuts) for name in _BY_STEP), strict=True)
    samples = tuple(
        Trajectory(
            **dict(zip(_BY_STEP, part, strict=True)),
            stop=Stop(sample["stop"]),
            output=Output(**sample["output"]),
            context={key: arrays[name] for key, name in sample["context"].items()},
            parents=arrays.get(sample["parents"]),
        )
        for part, sample in zip(parts, record["samples"], strict=True)
    )
    return samples, tuple(Score(**score) for score in record["scores"])


def _checksum(text: str, arrays: Mapping[str, NDArray[Any]]) -> str:
    checksum = zlib.crc32(text.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, checksum)
    return str(checksum)
