"""One rank of the diffusers and peft trainer: a frozen transformer, and the adapter on it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from runtime.config.train import TrainSettings
from runtime.families.flow.base import LATENTS
from runtime.families.flow.denoiser import Denoiser, FlowSpec, section, texts_of
from runtime.families.flow.loading import adapter_of
from runtime.families.flow.transition import Gaussian
from runtime.training.base import Scored
from runtime.training.flow.adapter import Adapter, learning_rate
from runtime.training.flow.replay import replay
from runtime.training.packing import Tree
from runtime.trajectory import Floats


@dataclass(frozen=True)
class FlowPack:
    """One step of some samples of one group. They share text and noise level: no padding."""

    samples: Sequence[Scored]
    step: int
    is_shared: bool
    """Whether they all take it from the same place, so that the model runs once."""
    counts: bool = True
    """False for one that only keeps this rank in step with the others."""

    @property
    def branches(self) -> list[Scored]:
        at = slice(self.step, self.step + 1)
        return [
            Scored(s.actions[at], s.mask[at], s.columns[at], {})
            for s in (self.samples if self.counts else ())
        ]


class FlowTrainer:
    has_exact_kl = True

    def __init__(
        self, spec: FlowSpec, settings: TrainSettings, steps: int, *, keep_reference: bool = False
    ) -> None:
        self.spec, self._settings, self._steps, self._step = spec, settings, steps, 0
        self._needs_kl = keep_reference
        self._denoiser = Denoiser(spec)
        self._model = self._denoiser.model
        if settings.recompute:
            self._model.enable_gradient_checkpointing()
        if spec.flow.shard:
            _shard(self._model, spec.device)
        self._model.to(spec.device)
        self._adapter = Adapter(adapter_of(self._model), settings, spec.seed)
        self._batch = max(settings.tokens_per_microbatch // spec.family.tokens(spec.flow), 1)

    @property
    def lr(self) -> float:
        return learning_rate(self._settings, self._step, self._steps)

    def pack(self, trees: Sequence[Tree[Scored]]) -> list[FlowPack]:
        """Returns this rank's micro-batches. Call it before the weights that sampled change."""
        packs = [pack for tree in trees if tree.branches for pack in self._packs_of(tree.branches)]
        # Shards are gathered in every pass, so all ranks must make equally many.
        while self.spec.flow.shard and len(packs) % dist.get_world_size():
            packs.append(dataclasses.replace(packs[0], counts=False))
        own = packs[dist.get_rank() :: dist.get_world_size()]
        needed = {
            id(s): s for pack in (packs if self.spec.flow.shard else own) for s in pack.samples
        }
        whole = {key: replay(self._denoiser, s, self.spec.device) for key, s in needed.items()}
        return [dataclasses.replace(p, samples=[whole[id(s)] for s in p.samples]) for p in own]

    def logprobs(
        self, packs: Sequence[FlowPack], temperature: float, *, reference: bool = False
    ) -> list[Tensor]:
        predict = self._reference if reference else self._predict
        # Compiled with no gradient it would round otherwise, and the ratio would not start at 1.
        with torch.set_grad_enabled(self.spec.compiles):
            return [self._logprobs(pack, predict(pack)).detach() for pack in packs]

    def accumulate(
        self, packs: Sequence[FlowPack], temperature: float, loss: Callable[..., Tensor]
    ) -> None:
        for index, pack in enumerate(packs):
            reference = self._reference(pack) if self._needs_kl else None
            move = self._predict(pack)
            logprobs = self._logprobs(pack, move)
            kl = move.kl(reference)[: len(logprobs)] if reference else None
            loss(index, logprobs, kl).backward()

    def reduce(self) -> None:
        dist.all_reduce(self._adapter.gradient)

    def update(self, count: float) -> float:
        return self._adapter.update(count, self.lr)

    def end_step(self) -> None:
        self._step += 1

    def leave(self) -> None:
        self._denoiser.leave()

    def arrive(self) -> None:
        self._denoiser.arrive()

    def gather[T](self, value: T) -> list[T]:
        values = [value] * dist.get_world_size()
        if len(values) > 1:
            dist.all_gather_object(values, value)
        return values

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, factor.detach()) for name, factor in self._adapter.factors.items())

    def save(self, folder: Path) -> None:
        if dist.get_rank() == 0:
            self._adapter.save(folder)

    def load(self, folder: Path, step: int) -> None:
        self._adapter.load(folder)
        self._step = step

    def _packs_of(self, group: Sequence[Scored]) -> Iterator[FlowPack]:
        first, *others = (_before(sample, 0) for sample in group)
        is_shared = not section(group[0].context, "lead") and all(
            np.array_equal(first[name], other[name]) for other in others for name in first
        )
        if is_shared:
            yield FlowPack(group, 0, is_shared=True)
        for samples in batched(group, self._batch):
            for step in range(is_shared, len(group[0].actions)):
                yield FlowPack(samples, step, is_shared=False)

    def _predict(self, pack: FlowPack) -> Gaussian:
        step, context = pack.step, pack.samples[0].context
        befores = [
            _before(sample, step) for sample in pack.samples[: 1 if pack.is_shared else None]
        ]
        x = {name: self._tensor(np.stack([b[name] for b in befores])) for name in befores[0]}
        sigmas = {
            name: (float(levels[step]), float(levels[step + 1]))
            for name, levels in section(context, "sigmas").items()
        }
        texts = texts_of(context, self.spec.device)
        mean, std = self._denoiser.step(x, sigmas, texts, noisy=True)[LATENTS]
        return Gaussian(mean.expand(len(pack.samples), *mean.shape[1:]), std)

    @torch.no_grad()
    def _reference(self, pack: FlowPack) -> Gaussian:
        self._model.disable_adapters()
        try:
            return self._predict(pack)
        finally:
            self._model.enable_adapters()

    def _logprobs(self, pack: FlowPack, move: Gaussian) -> Tensor:
        actions = self._tensor(np.stack([sample.actions[pack.step] for sample in pack.samples]))
        return move.logprob(actions)[: len(actions) * pack.counts]

    def _tensor(self, array: Floats) -> Tensor:
        return torch.tensor(array, device=self.spec.device)


def _before(sample: Scored, step: int) -> dict[str, Floats]:
    streams = section(sample.context, "before")
    latents = sample.actions[step - 1] if step else streams[LATENTS][0]
    return {name: latents if name == LATENTS else rows[step] for name, rows in streams.items()}


def _shard(model: Any, device: torch.device) -> None:
    """Splits the blocks' frozen weights. The adapter and the few other layers stay whole."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    adapter = set(adapter_of(model).values())
    rest = set(model.parameters()) - set(model.transformer_blocks.parameters())
    for block in model.transformer_blocks:
        fully_shard(block, mesh=mesh, ignored_params=adapter)
    fully_shard(model, mesh=mesh, ignored_params=adapter | rest)
