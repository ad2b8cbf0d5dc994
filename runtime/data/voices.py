"""Voice cloning: a row's `reference_audio` and `reference_text` become part of its prompt."""

import io
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import soundfile

from runtime.audio import Audio, InvalidAudioError, Waveform
from runtime.errors import DataError
from runtime.trajectory import Ids, Row

_SHORTEST_SECONDS, _LONGEST_SECONDS = 0.1, 60
_SILENCE = 1e-3

VoiceEncoder = Callable[[Waveform, int], Ids]
"""From mono samples and their rate to rows of codes."""


@runtime_checkable
class ClonesVoices(Protocol):
    """What a family adds to take a reference."""

    def with_voice(
        self, ids: list[int], transcript: str | None, samples: int, rate: int
    ) -> list[int]:
        """Returns the prompt with a placeholder for each row of the reference's codes."""
        ...

    def voice_encoder(self, *, random_weights: bool) -> VoiceEncoder: ...


def add_voice(family: object, row: Row, ids: list[int]) -> tuple[list[int], Path | None]:
    """Returns the row's whole prompt and its reference file."""
    name, transcript = row.get("reference_audio"), row.get("reference_text")
    if not name:
        if transcript:
            raise DataError("the row has `reference_text`, but no `reference_audio`")
        return ids, None
    if not isinstance(family, ClonesVoices):
        raise DataError("the row has `reference_audio`, and this model cannot clone a voice")
    if not isinstance(name, str) or not isinstance(transcript, str | None):
        raise DataError("`reference_audio` must be a path, and `reference_text` a text")
    return family.with_voice(ids, transcript, *measure(Path(name))), Path(name)


def measure(file: Path) -> tuple[int, int]:
    """Returns a reference's samples and their rate."""
    try:
        return _measure(file, file.stat().st_mtime_ns)
    except (OSError, soundfile.LibsndfileError, InvalidAudioError):
        reason = "is not an audio file" if file.exists() else "does not exist"
        raise DataError(f"`reference_audio` {file} {reason}") from None


@lru_cache(maxsize=1 << 16)
def _measure(file: Path, _modified: int) -> tuple[int, int]:
    audio = Audio.read(file)
    if (seconds := soundfile.info(io.BytesIO(audio.data)).duration) > _LONGEST_SECONDS:
        raise DataError(f"{file} lasts {seconds:.1f} s; use up to {_LONGEST_SECONDS} s")
    waveform, rate = audio.waveform()
    if len(waveform) < _SHORTEST_SECONDS * rate or np.ptp(waveform) < _SILENCE:
        raise DataError(f"{file} is silent, or shorter than {_SHORTEST_SECONDS} s")
    return len(waveform), rate
