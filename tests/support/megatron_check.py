"""Runs megatron-core's dynamic engine against transformers: `python -m` this, with a folder.

Without a GPU, the engine's events, its pinned memory and three kernels are replaced. So it needs a
process of its own.
"""

import asyncio
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from megatron.core.inference.contexts import dynamic_context
from megatron.core.inference.sampling.torch_sampling import TorchSampling
from megatron.core.transformer import attention

from runtime.config.engine import EngineSettings
from runtime.config.run import ModelSettings
from runtime.engines.base import EngineSpec
from runtime.engines.megatron.engine import MegatronEngine
from runtime.errors import EngineError, NoWeightsError
from runtime.families import load_family
from runtime.training import cpu
from runtime.trajectory import Stop, Version
from tests.support.models import Reference, write_text
from tests.support.parts import DEVICE, refit, replay, request_of, tensors_of

DTYPE, TOLERANCE = ("bfloat16", 0.15) if DEVICE.type == "cuda" else ("float32", 1e-4)


def paged_attention(q, k, v, *, cu_seqlens_q, seqused_k, page_table, **_):
    output = torch.zeros_like(q)
    for first, last, length, pages in zip(
        cu_seqlens_q, cu_seqlens_q[1:], seqused_k, page_table, strict=False
    ):
        if last > first and length:
            seen = (cache[pages].flatten(0, 1)[:length].transpose(0, 1) for cache in (k, v))
            mask = torch.ones(last - first, length).tril(length - (last - first)).bool()
            output[first:last] = torch.nn.functional.scaled_dot_product_attention(
                q[first:last].transpose(0, 1), *seen, mask, enable_gqa=True
            ).transpose(0, 1)
    return output, None


def pass_for_a_gpu():
    def nothing(*_, **__):
        pass

    def unpinned(make):
        return lambda *size, pin_memory=False, **options: make(*size, **options)

    overlay = cpu._torch_without_cuda()
    vars(overlay.cuda).update(
        Event=lambda **_: SimpleNamespace(record=nothing, synchronize=nothing, wait=nothing),
        Stream=nothing,
        memory_stats=lambda: {f"{k}_bytes.all.current": 0 for k in ("allocated", "reserved")},
    )
    for name in ("empty", "full", "ones", "zeros", "tensor", "arange", "empty_like"):
        setattr(overlay, name, unpinned(getattr(overlay, name)))
    torch.Tensor.pin_memory = torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    attention.HAVE_FA4, attention.flash_attn4_varlen_func = True, paged_attention
    dynamic_context.triton_append_key_value_cache = None
    unseeded = TorchSampling.sample_from_logits
    TorchSampling.sample_from_logits = staticmethod(
        lambda *given, **options: unseeded(*given, **options | {"row_seeds": None})
    )


def assert_matches(folder, request, sample, steps=slice(None)):
    given = request.prompt.tokens, sample.actions, sample.mask, request.temperature
    expected = Reference(folder).logprobs(*given).detach().numpy()
    assert (gap := np.abs(sample.logprobs - expected)[steps].mean()) < TOLERANCE, gap


async def check(kind, folder):
    old, new = (write_text(folder / f"{kind}-{seed}", kind, seed) for seed in range(2))
    family, dtype = load_family(str(old)), getattr(torch, DTYPE)
    model = ModelSettings(path=str(old), dtype=DTYPE)
    spec = EngineSpec(model, EngineSettings(), DEVICE.type, False, 16, 1024)
    engine = await asyncio.to_thread(MegatronEngine, family, spec)
    first, second = ({n: t.to(dtype) for n, t in tensors_of(f).items()} for f in (old, new))
    await refit(engine, first, Version(2, 5))

    requests = [request_of(4, 5, 6, seeds=range(8)), request_of(7, temperature=0.5)]
    groups = await asyncio.gather(*map(engine.generate, requests))
    for request, samples in zip(requests, groups, strict=True):
        for sample in samples:
            assert_matches(old, request, sample)
            assert (
                sample.stop == replay(family, sample.actions)[1] and sample.output.text is not None
            )
            assert (sample.versions == (2, 5)).all()
    assert {sample.stop for samples in groups for sample in samples} == set(Stop)

    long = request_of(4, 5, 6, max_length=120, ignore_stop=True)
    running, abandoned = (asyncio.create_task(engine.generate(long)) for _ in range(2))
    await engine.generate(request_of(8, max_length=3))
    abandoned.cancel()
    await refit(engine, second, Version(2, 6))
    for sample in await running:
        switch = int((sample.versions[:, 1] == 5).sum())
        assert 0 < switch < len(sample) == 120 and (sample.versions[switch:] == (2, 6)).all()
        assert_matches(old, long, sample, slice(switch))
        assert_matches(new, long, sample, slice(switch, None))

    # A refit that fails, with a sample under way.
    lost = asyncio.create_task(engine.generate(long))
    await engine.generate(request_of(8, max_length=3))
    await engine._in_turn(engine._session.suspend)
    await engine.forget()
    assert isinstance(await error_of(lost), NoWeightsError)
    await refit(engine, first, Version(3, 0))
    assert_matches(old, requests[1], (await engine.generate(requests[1]))[0])

    too_long = request_of(*[4] * (family.backbone.context + 1))
    assert isinstance(await error_of(engine.generate(too_long)), EngineError)
    assert not engine._session._staged
    engine._session._engine.controller.inference_wrapped_model.model.forward = lambda *_, **__: (
        1 / 0
    )
    assert "division by zero" in str(await error_of(engine.generate(long)))


async def error_of(work):
    return (await asyncio.wait_for(asyncio.gather(work, return_exceptions=True), 60))[0]


if DEVICE.type == "cpu":
    pass_for_a_gpu()
for kind in sys.argv[2:]:
    asyncio.run(check(kind, Path(sys.argv[1])))
