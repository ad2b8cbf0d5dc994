"""The embedded engine of text and speech models."""

import dataclasses

import psutil
import torch

from runtime.batching import Batcher
from runtime.config.engine import cache_share, whole_pages
from runtime.devices import claim_device, compute_dtype
from runtime.engines.base import EngineSpec, Request
from runtime.engines.embedded.batch import Batch
from runtime.engines.embedded.decoder import cache_bytes_per_token
from runtime.engines.embedded.scheduler import Scheduler
from runtime.engines.threaded import ThreadedEngine
from runtime.families.base import Family
from runtime.trajectory import Trajectory

# Small enough that the first groups are scored while the rest are rendered.
_RENDER_BATCH = 32


class EmbeddedEngine(ThreadedEngine):
    def __init__(self, family: Family, spec: EngineSpec) -> None:
        self._device = claim_device(
            spec.device, sharers=spec.sharers, deterministic=spec.deterministic
        )
        self._dtype = compute_dtype(spec.model, spec.device)
        render = family.renderer(self._device, random_weights=spec.model.random_weights)
        self._render = Batcher(render, 1 if spec.deterministic else _RENDER_BATCH)
        cached = cached_tokens(family, spec, self._device, self._dtype)
        # Groups whose samples have mostly ended keep their slots, while others join.
        slots = 2 * max(cached, whole_pages(spec.tokens))
        batch = Batch(family, spec.samples, slots, cached, self._device, self._dtype)
        scheduler = Scheduler(
            batch, spec.samples, slots, cached, family.cells, alone=spec.deterministic
        )
        super().__init__(scheduler, batch.decoder.tensors, self._device, self._dtype, spec, batch)

    async def generate(self, request: Request) -> list[Trajectory]:
        samples = await super().generate(request)
        outputs = await self._render([sample.actions for sample in samples])
        return [dataclasses.replace(s, output=o) for s, o in zip(samples, outputs, strict=True)]


def cached_tokens(
    family: Family, spec: EngineSpec, device: torch.device, dtype: torch.dtype
) -> int:
    on_gpu = device.type == "cuda"
    memory = torch.cuda.mem_get_info(device)[1] if on_gpu else psutil.virtual_memory().total
    share = cache_share(beside_trainer=spec.shares_gpu and not spec.takes_turns)
    affordable = int(memory * share) // cache_bytes_per_token(family.backbone, dtype)
    return whole_pages(spec.settings.cache_tokens or min(spec.tokens, affordable))
