"""Denoises one group: together up to its window, then each sample with noise of its own."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.config.flow import FlowSettings
from runtime.engines.base import Request
from runtime.engines.flow.queue import Paced
from runtime.families.flow.base import LATENTS, Encoder, Streams, Text
from runtime.families.flow.denoiser import Denoiser, FlowSpec, Sigmas
from runtime.families.flow.transition import Gaussian
from runtime.trajectory import Floats, Stop, Trajectory, Version


def draw_window(flow: FlowSettings, seeds: Sequence[int]) -> range:
    first, end = flow.window
    start = int(np.random.default_rng(seeds).integers(first, end - flow.noisy_steps + 1))
    return range(start, start + flow.noisy_steps)


class GroupSampler:
    def __init__(self, spec: FlowSpec) -> None:
        self._spec, self._flow, family = spec, spec.flow, spec.family
        self.denoiser = Denoiser(spec)
        self.denoiser.model.to(spec.device).requires_grad_(False)
        self._encoder: Encoder = family.word_encoder
        if "text_encoder" in family.parts and not spec.model.random_weights:
            is_apart = spec.flow.encode_on_cpu or spec.takes_turns
            place = torch.device("cpu") if is_apart else spec.device
            self._encoder = family.text_encoder(place, spec.dtype)
        self._decode = family.decoder(self._load, spec.flow)
        self._shapes = family.shapes(spec.flow)
        self._sigmas = {
            steps: {name: s.tolist() for name, s in family.sigmas(spec.flow, steps).items()}
            for steps in (spec.flow.steps, spec.flow.eval_steps)
        }
        self._negative: dict[str, Text] = {}
        if spec.flow.guidance != 1:
            self._negative = {"negative": self._encode(spec.flow.negative_prompt)}

    def sample(self, request: Request, version: Callable[[], Version]) -> Paced[list[Trajectory]]:
        """An evaluation has no window. Its samples start apart, and record only where they end."""
        flow, count, explores = self._flow, len(request.seeds), not request.is_evaluation
        steps = flow.steps if explores else flow.eval_steps
        window = draw_window(flow, request.seeds) if explores else range(steps - 1, steps)
        streams = [torch.Generator().manual_seed(seed) for seed in request.seeds]
        starts = streams[:1] if explores else streams
        x = {name: self._noise(shape, starts) for name, shape in self._shapes.items()}
        texts = {"prompt": self._encode(request.prompt.row["prompt"]), **self._negative}
        record = _Record(count)
        for step in range(steps):
            sigmas = {name: (s[step], s[step + 1]) for name, s in self._sigmas[steps].items()}
            noisy = explores and step in window
            moves = yield from self._step(x, sigmas, texts, noisy)
            after, logprobs = {name: move.mean for name, move in moves.items()}, torch.zeros(count)
            if noisy:
                after = {name: mean.expand(count, *mean.shape[1:]) for name, mean in after.items()}
                noise = self._noise(self._shapes[LATENTS], streams)
                after[LATENTS] = after[LATENTS] + moves[LATENTS].std * noise
                logprobs = moves[LATENTS].logprob(after[LATENTS])
            if step in window:
                record.add(x, after[LATENTS], logprobs, version())
            x = after
        outputs = []
        for batch in self._batches(x):
            outputs += self._decode(batch)
            yield
        shared = {
            f"sigmas/{name}": np.array(s[window.start : window.stop + 1], np.float32)
            for name, s in self._sigmas[steps].items()
        }
        shared |= {f"{t}/{k}": _array(v) for t, text in texts.items() for k, v in text.items()}
        mask = np.full((len(window), 1), explores)
        return [
            Trajectory(actions, mask, logprobs, record.versions, Stop.FINISHED, output, context)
            for (actions, logprobs, before), output in zip(record.samples(), outputs, strict=True)
            for context in [shared | before if explores else {}]
        ]

    def _load(self, part: str) -> Any:
        model = self._spec.load(part).to(self._spec.device)
        if self._spec.compiles and type(model).__name__ == "AutoencoderKL":
            model.decoder.to(memory_format=torch.channels_last).compile()
        return model

    def _step(
        self, x: Streams, sigmas: Sigmas, texts: Mapping[str, Text], noisy: bool
    ) -> Paced[dict[str, Gaussian]]:
        yield
        parts = [self.denoiser.step(b, sigmas, texts, noisy=noisy) for b in self._batches(x)]
        return {n: Gaussian(torch.cat([p[n].mean for p in parts]), parts[0][n].std) for n in x}

    def _batches(self, x: Streams) -> Iterator[Streams]:
        for first in range(0, len(x[LATENTS]), self._flow.batch):
            yield {name: rows[first : first + self._flow.batch] for name, rows in x.items()}

    def _noise(self, shape: tuple[int, ...], streams: Sequence[torch.Generator]) -> Tensor:
        """Drawn on the CPU, so that a seed means the same on every device."""
        return torch.stack([torch.randn(shape, generator=s) for s in streams]).to(self._spec.device)

    @torch.no_grad()
    def _encode(self, prompt: str) -> Text:
        return {k: v.to(self._spec.device, torch.float32) for k, v in self._encoder(prompt).items()}


class _Record:
    """The steps of the window, on the CPU."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._start: Floats | None = None
        self._steps: list[dict[str, Floats]] = []
        self.versions = np.zeros((0, 2), np.int32)

    def add(self, before: Streams, actions: Tensor, logprobs: Tensor, version: Version) -> None:
        if self._start is None:
            self._start = _array(before[LATENTS][:1])
        others = ((f"before/{n}", rows) for n, rows in before.items() if n != LATENTS)
        columns = chain([("actions", actions), ("logprobs", logprobs)], others)
        self._steps.append({k: _array(v.expand(self._count, *v.shape[1:])) for k, v in columns})
        self.versions = np.vstack([self.versions, version], dtype=np.int32)

    def samples(self) -> Iterator[tuple[Floats, Floats, dict[str, Floats]]]:
        assert self._start is not None
        for index in range(self._count):
            own = {k: np.stack([step[k][index] for step in self._steps]) for k in self._steps[0]}
            yield own.pop("actions"), own.pop("logprobs"), own | {f"before/{LATENTS}": self._start}


def _array(tensor: Tensor) -> Floats:
    return tensor.contiguous().cpu().numpy()
