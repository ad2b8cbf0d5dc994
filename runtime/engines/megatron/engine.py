"""megatron-core's dynamic engine, inside the replica, on one GPU."""

import asyncio
import copy
import dataclasses
from types import SimpleNamespace

import torch
from megatron.core import parallel_state
from megatron.core.inference.config import (
    AsyncScheduleMode,
    InferenceConfig,
    KVCacheManagementMode,
)
from megatron.core.inference.contexts import DynamicInferenceContext
from megatron.core.inference.engines import DynamicInferenceEngine
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import (
    GPTInferenceWrapper,
)
from megatron.core.inference.text_generation_controllers.text_generation_controller import (
    TextGenerationController,
)

from runtime.config.train import ParallelSettings
from runtime.devices import claim_device, compute_dtype
from runtime.engines.base import EngineSpec, Request
from runtime.engines.embedded.decoder import cache_bytes_per_token
from runtime.engines.embedded.engine import cached_tokens
from runtime.engines.megatron.model import ServedModel
from runtime.engines.megatron.session import Session
from runtime.engines.threaded import ThreadedEngine
from runtime.families.text import Text
from runtime.refit.protocol import Link
from runtime.training.trainer import start_megatron
from runtime.trajectory import Trajectory

_BLOCK, _ROWS = 256, 8


class MegatronEngine(ThreadedEngine):
    def __init__(self, family: Text, spec: EngineSpec) -> None:
        """Call it on a thread that has no running event loop."""
        device = claim_device(spec.device, sharers=spec.sharers)
        dtype = compute_dtype(spec.model, spec.device)
        if not parallel_state.is_initialized():
            store = torch.distributed.HashStore()
            backend = "nccl" if device.type == "cuda" else "gloo"
            torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
            start_megatron(device, ParallelSettings(), spec.refit.timeout)
        model, shape = ServedModel(family, device, dtype), family.backbone
        # It keeps a prompt for each sample, and a spare block.
        tokens = cached_tokens(family, spec, device, dtype) + (spec.samples + 1) * _BLOCK
        settings = InferenceConfig(
            block_size_tokens=_BLOCK,
            buffer_size_gb=tokens * cache_bytes_per_token(shape, dtype) / 2**30,
            max_requests=spec.samples + -spec.samples % _ROWS,
            max_sequence_length=shape.context,
            enable_chunked_prefill=True,
            kv_cache_management_mode=KVCacheManagementMode.RECOMPUTE,
            async_sched_mode=AsyncScheduleMode.LEGACY,
            logprobs_mode="processed_logprobs",  # With the temperature.
            gc_mode="default",
        )
        attention_only = copy.copy(model.config)
        attention_only.num_layers = shape.layers
        context = DynamicInferenceContext(attention_only, settings)
        no_tokenizer = SimpleNamespace(eod=-1, detokenize=lambda *_, **__: "")
        controller = TextGenerationController(GPTInferenceWrapper(model, context), no_tokenizer)

        async def build() -> DynamicInferenceEngine:
            return DynamicInferenceEngine(controller, context)  # It keeps the running loop.

        loop = asyncio.new_event_loop()
        self._session = Session(loop.run_until_complete(build()), loop, family.stop_ids)
        self._render = family.renderer(device, random_weights=False)
        super().__init__(self._session, model.tensors, device, dtype, spec)

    async def generate(self, request: Request) -> list[Trajectory]:
        samples = await super().generate(request)
        outputs = self._render([sample.actions for sample in samples])
        return [dataclasses.replace(s, output=o) for s, o in zip(samples, outputs, strict=True)]

    async def pause(self, link: Link) -> None:
        await super().pause(link)
        await self._in_turn(self._session.suspend)
