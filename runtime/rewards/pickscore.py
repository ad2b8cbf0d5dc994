"""PickScore: how much people would prefer a picture for its prompt. A video is its frames' mean."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import AutoTokenizer, CLIPImageProcessorPil, CLIPModel

from runtime.batching import Batcher
from runtime.models import model_folder
from runtime.pictures import Pixels
from runtime.rewards.base import Sample
from runtime.trajectory import Score

# Flow-GRPO's divisor, which brings a good picture's score near 0.8.
_SCALE = 26


class PickScore:
    def __init__(self, name: str, device: str, batch_size: int) -> None:
        folder = model_folder(name)
        self._device, self._batch_size = device, batch_size
        self._model = CLIPModel.from_pretrained(folder, dtype=torch.float32)
        torch.nn.Module.to(self._model, device)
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
                clips = await asyncio.gather(*decoding)
                pairs = zip(samples, clips, strict=True)
                scores = iter(await self._model([(str(s.prompt), f) for s, c in pairs for f in c]))
        except Exception as error:
            return [Score(None, f"{type(error).__name__}: {error}")] * len(samples)
        means = torch.tensor([sum(next(scores) for _ in clip) / len(clip) for clip in clips])
        return [Score(float(m)) if m.isfinite() else Score(None, "not finite") for m in means]
