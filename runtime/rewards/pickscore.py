"""PickScore: how much people would prefer a picture for its prompt. A video is its frames' mean."""

import asyncio
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from statistics import fmean

import torch
from transformers import AutoTokenizer, CLIPImageProcessorPil, CLIPModel

from runtime.batching import Batcher
from runtime.errors import describe
from runtime.models import load_whole, model_folder
from runtime.pictures import Pixels
from runtime.rewards.base import Sample
from runtime.trajectory import Score

# Flow-GRPO's divisor, which brings a good picture's score near 0.8.
_SCALE = 26


class PickScore:
    def __init__(self, name: str, device: str, batch_size: int) -> None:
        folder = model_folder(name)
        self._device, self._batch_size = device, batch_size
        self._model = load_whole(CLIPModel, folder, dtype=torch.float32).to(device)
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self._processor = CLIPImageProcessorPil.from_pretrained(folder)

    def __call__(self, pairs: list[tuple[str, Pixels]]) -> list[float]:
        starts = range(0, len(pairs), self._batch_size)
        return [s for start in starts for s in self._score(pairs[start:][: self._batch_size])]

    def _prepare(self, pixels: Pixels) -> torch.Tensor:
        made = self._processor([pixels], input_data_format="channels_last", return_tensors="pt")
        prepared: torch.Tensor = made.pixel_values
        return prepared

    @torch.no_grad()
    def _score(self, pairs: list[tuple[str, Pixels]]) -> list[float]:
        prompts = list(dict.fromkeys(prompt for prompt, _ in pairs))
        longest = len(self._model.text_model.embeddings.position_embedding.weight)
        texts = self._tokenizer(
            prompts, padding=True, truncation=True, max_length=longest, return_tensors="pt"
        )
        with ThreadPoolExecutor() as threads:
            images = torch.cat(list(threads.map(self._prepare, (pixels for _, pixels in pairs))))
        logits = self._model(
            input_ids=texts.input_ids.to(self._device),
            attention_mask=texts.attention_mask.to(self._device),
            pixel_values=images.to(self._device),
        ).logits_per_image.tolist()
        return [row[prompts.index(p)] / _SCALE for row, (p, _) in zip(logits, pairs, strict=True)]


class PickScoreReward:
    def __init__(
        self, model: Batcher[tuple[str, Pixels], float], frames: int, timeout: float
    ) -> None:
        self._model, self._frames, self._timeout = model, frames, timeout

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        try:
            async with asyncio.timeout(self._timeout):
                decoding = (asyncio.to_thread(sample.frames, self._frames) for sample in samples)
                clips = await asyncio.gather(*decoding, return_exceptions=True)
                pairs = [
                    (str(sample.prompt), frame)
                    for sample, clip in zip(samples, clips, strict=True)
                    for frame in (() if isinstance(clip, BaseException) else clip)
                ]
                scores = iter(await self._model(pairs))
        except Exception as error:
            return [_failed(error)] * len(samples)
        return [
            _failed(clip) if isinstance(clip, BaseException) else _mean(islice(scores, len(clip)))
            for clip in clips
        ]


def _failed(error: BaseException) -> Score:
    return Score(None, describe(error))


def _mean(scores: Iterable[float]) -> Score:
    return Score(mean) if math.isfinite(mean := fmean(scores)) else Score(None, "not finite")
