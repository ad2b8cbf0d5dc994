"""Voice cloning: a row's `reference_audio` and `reference_text` become part of its prompt."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol, runtime_checkable

import soundfile

from runtime.audio import Waveform
from runtime.errors import DataError
from runtime.trajectory import Ids, Row

_LONGEST_SECONDS = 60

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


def add_voice(
    family: object, row: Row, ids: list[int], folder: Path
) -> tuple[list[int], Path | None]:
    """Returns the row's whole prompt and its reference file, of which only the header is read."""
    name, transcript = row.get("reference_audio"), row.get("reference_text")
    if not name:
        if transcript:
            raise DataError("the row has `reference_text`, but no `reference_audio`")
        return ids, None
    if not isinstance(family, ClonesVoices):
        raise DataError("the row has `reference_audio`, and this model cannot clone a voice")
    if not isinstance(name, str) or not isinstance(transcript, str | None):
        raise DataError("`reference_audio` must be a path, and `reference_text` a text")
    file = folder / name
    try:
        header = soundfile.info(file)
    except soundfile.LibsndfileError:
        reason = "is not an audio file" if file.exists() else "does not exist"
        raise DataError(f"`reference_audio` {file} {reason}") from None
    if not 0 < header.duration <= _LONGEST_SECONDS:
        raise DataError(f"{file} lasts {header.duration:.0f} s; use up to {_LONGEST_SECONDS} s")
    return family.with_voice(ids, transcript, header.frames, header.samplerate), file
