"""Audio as it travels from an engine to the rewards and the run folder."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import soundfile
from numpy.typing import NDArray

from runtime.errors import AntiphonError
from runtime.imports import naming_extras

Waveform = NDArray[np.float32]
# libsndfile guesses the length of an MP3 that does not state it, and may cut it short.
_FFMPEG_SUFFIXES = (".aac", ".m4a", ".mp3", ".mp4", ".webm", ".wma")


class InvalidAudioError(AntiphonError, ValueError):
    """The bytes are not playable audio."""


@dataclass(frozen=True)
class Audio:
    """The bytes of one audio file. Engines write 16-bit mono WAV."""

    data: bytes = field(repr=False)

    @classmethod
    def from_waveform(cls, waveform: Waveform, rate: int) -> Self:
        """Encodes mono samples in [-1, 1]. Non-finite samples give a clip of no frames."""
        playable = waveform if np.isfinite(waveform).all() else waveform[:0]
        file = io.BytesIO()
        soundfile.write(file, playable.clip(-1, 1), rate, format="WAV", subtype="PCM_16")
        return cls(file.getvalue())

    @classmethod
    def read(cls, file: Path) -> Self:
        """Reads any common format."""
        data = file.read_bytes()
        return cls.decode(data) if file.suffix.lower() in _FFMPEG_SUFFIXES else cls(data)

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """FFmpeg turns the first soundtrack into WAV. Without one, the result has no bytes."""
        with naming_extras():
            import av

        try:
            with av.open(io.BytesIO(data), "r") as clip:
                rate, planar = clip.streams.audio[0].cctx.rate, av.AudioResampler("fltp")
                frames = [f for frame in clip.decode(audio=0) for f in planar.resample(frame)]
            channels: Waveform = np.hstack([frame.to_ndarray() for frame in frames], dtype="f4")
        except (av.FFmpegError, IndexError, ValueError):
            return cls(b"")
        return cls.from_waveform(channels.mean(axis=0), rate)

    @property
    def seconds(self) -> float:
        waveform, rate = self.waveform()
        return len(waveform) / rate

    def waveform(self) -> tuple[Waveform, int]:
        """Returns mono samples and their rate."""
        try:
            channels, rate = soundfile.read(io.BytesIO(self.data), dtype="float32", always_2d=True)
        except soundfile.LibsndfileError as error:
            raise InvalidAudioError(f"not an audio file: {error.error_string}") from None
        if not np.isfinite(channels).all():
            raise InvalidAudioError("the audio holds non-finite samples")
        return channels.mean(axis=1), rate
