"""Rewards speech in the voice of the row's `reference_audio`: the cosine of their x-vectors."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import AutoFeatureExtractor, AutoModelForAudioXVector

from runtime.audio import Audio, InvalidAudioError, Waveform
from runtime.batching import Batcher
from runtime.errors import describe
from runtime.models import load_whole
from runtime.rewards.base import Sample
from runtime.rewards.speech.waveform import RATE, read_waveform, why_not_speech
from runtime.trajectory import Score

_LOWEST = -1.0


class SpeakerReward:
    """Clips are embedded one by one: these models' first norm would count a batch's padding."""

    def __init__(self, folder: Path, device: str, timeout: float) -> None:
        self._model = load_whole(AutoModelForAudioXVector, folder).to(device)
        self._features = AutoFeatureExtractor.from_pretrained(folder, trust_remote_code=False)
        self._device, self._timeout = device, timeout
        self._in_turn = Batcher[Sample, Score](lambda group: list(map(self._score, group)), 1)
        self._voice = lru_cache(4096)(lambda file: self._embed(read_waveform(Audio.read(file))))

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        try:
            async with asyncio.timeout(self._timeout):
                return await self._in_turn(samples)
        except Exception as error:
            return [Score(None, describe(error))] * len(samples)

    def _score(self, sample: Sample) -> Score:
        wanted = self._voice(Path(sample.row["reference_audio"]))
        try:
            waveform = read_waveform(sample.audio)
        except InvalidAudioError as error:
            return Score(_LOWEST, details={"fault": str(error)})
        if fault := why_not_speech(waveform):
            return Score(_LOWEST, details={"fault": fault})
        cosine = torch.cosine_similarity(wanted, self._embed(waveform))
        return Score(float(cosine)) if cosine.isfinite() else Score(None, "not finite")

    @torch.no_grad()
    def _embed(self, waveform: Waveform) -> Tensor:
        # The convolutions need about half a second, so a shorter clip is repeated.
        waveform = np.resize(waveform, max(len(waveform), RATE))
        inputs = self._features(waveform, sampling_rate=RATE, return_tensors="pt").input_values
        embeddings: Tensor = self._model(inputs.to(self._device)).embeddings
        return embeddings
