"""Checks and prepares audio for any speech recogniser.

Recognisers write "you" or "Thank you." for silence and noise, and a policy would learn to exploit
that. So a clip is transcribed only if it holds a voice: a sound with a pitch, which changes.
"""

from dataclasses import dataclass

import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from runtime.audio import Audio, InvalidAudioError, Waveform
from runtime.trajectory import Mask

RATE = 16_000

_FRAME = RATE * 40 // 1000
_FFT = 1024
_LOWEST_PITCH = 60
_SILENCE_RMS = 1e-3
# Measured on synthetic speech, a lone "you" has 9 voiced frames whose spectra vary by 0.14; noise
# has no voiced frames, and tones and a codec stuck on one frame mostly vary by under 0.01.
_VOICED_CORRELATION = 0.6
_VOICED_FRAMES = 3
_SPECTRAL_VARIATION = 0.02


@dataclass(frozen=True)
class Speech:
    """Mono samples at `RATE`, and the language to hear them in."""

    waveform: Waveform
    language: str


def read_waveform(audio: Audio | None) -> Waveform:
    """Returns mono samples at `RATE`, or raises `InvalidAudioError`."""
    if audio is None:
        raise InvalidAudioError("there is no audio")
    waveform, rate = audio.waveform()
    resampled: Waveform = soxr.resample(waveform, rate, RATE)
    if len(resampled) < _FRAME:
        raise InvalidAudioError("the audio is empty")
    return resampled


def why_not_speech(waveform: Waveform) -> str | None:
    """Names the fault of silence, noise and steady tones; None for anything with a voice."""
    frames = sliding_window_view(waveform, _FRAME)[:: _FRAME // 2]
    loudness = frames.std(axis=1)
    if loudness.max() < _SILENCE_RMS:
        return "the audio is silent"
    frames = frames[loudness > loudness.max() / 30]
    window = np.hanning(_FRAME).astype(np.float32)
    spectra = np.abs(np.fft.rfft((frames - frames.mean(axis=1, keepdims=True)) * window, _FFT))
    spectra[:, : _LOWEST_PITCH * _FFT // RATE + 1] = 0
    voiced = spectra[_has_pitch(spectra)]
    if len(voiced) < _VOICED_FRAMES:
        return "the audio is noise with no voice in it"
    shapes = voiced / np.linalg.norm(voiced, axis=1, keepdims=True)
    average = shapes.mean(axis=0)
    if np.median(1 - shapes @ average / np.linalg.norm(average)) < _SPECTRAL_VARIATION:
        return "the audio is a steady tone"
    return None


def _has_pitch(spectra: Waveform) -> Mask:
    """Whether each frame's autocorrelation comes back up after its first dip below zero."""
    correlation = np.fft.irfft(np.square(spectra))[:, : RATE // _LOWEST_PITCH]
    dipped = np.minimum.accumulate(correlation, axis=1) < 0
    pitched: Mask = (correlation * dipped).max(axis=1) > _VOICED_CORRELATION * correlation[:, 0]
    return pitched


def split_at_pauses(waveform: Waveform, limit: int) -> list[Waveform]:
    """Cuts into pieces of at most `limit` samples, at the quietest moments, losing nothing."""
    pieces = []
    pause = RATE // 10
    while len(waveform) > limit:
        # Neither side of a cut is a scrap: recognisers invent words for those.
        first, last = limit // 2, min(limit, len(waveform) - limit // 6)
        energy = np.cumsum(np.square(waveform[first:last], dtype=np.float64))
        cut = first + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        pieces.append(waveform[:cut])
        waveform = waveform[cut:]
    return [*pieces, waveform]
