import asyncio
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runtime.config.engine import PAGE
from runtime.engines.embedded import attention, scheduler
from runtime.engines.embedded.sampling import draw, random_stream
from runtime.engines.embedded.slots import Slots
from runtime.errors import EngineError, NoWeightsError
from runtime.families import load_family
from runtime.trajectory import Stop, Version
from tests.support.models import WRITERS, Reference
from tests.support.parts import loaded_engine, new_engine, refit, replay, request_of, tensors_of


def assert_matches(reference, request, sample, steps=slice(None)):
    expected = reference.logprobs(
        request.prompt.tokens, sample.actions, sample.mask, request.temperature
    )
    np.testing.assert_allclose(sample.logprobs[steps], expected.detach()[steps], atol=1e-4, rtol=0)


async def test_matches_transformers_while_groups_come_and_go(model, monkeypatch):
    monkeypatch.setattr(attention, "_SMALL_TILE", (2, 8))
    engine = await loaded_engine(model, samples=7, tokens=576)
    family, reference = load_family(str(model)), Reference(model)
    requests = [
        request_of(*range(3, 4 + 3 * i), seeds=range(i, 2 * i + 1), max_length=30 - 4 * i)
        for i in range(6)
    ] + [request_of(5, 6, temperature=0.5), request_of(7, max_length=1)]
    groups = await asyncio.gather(*map(engine.generate, requests))
    for request, samples in zip(requests, groups, strict=True):
        assert len(samples) == len(request.seeds)
        for sample in samples:
            assert_matches(reference, request, sample)
            mask, stop = replay(family, sample.actions)
            assert (sample.mask == mask).all() and sample.stop == stop
            assert stop == Stop.FINISHED or len(sample) == request.max_length
    assert {sample.stop for samples in groups for sample in samples} == set(Stop)


async def test_a_sample_depends_on_its_seed_and_not_on_its_batch(model):
    engine = await loaded_engine(model)
    (alone,) = await engine.generate(request_of(4, 5, seeds=[7], ignore_stop=True))
    _, crowd = await asyncio.gather(
        engine.generate(request_of(9, 9, 9)),
        engine.generate(request_of(4, 5, seeds=[1, 7, 2], ignore_stop=True)),
    )
    assert (alone.actions == crowd[1].actions).all()
    assert (alone.actions != crowd[0].actions).any()


async def test_nothing_cached_under_old_weights_is_used_again(kind, model, tmp_path):
    changed = WRITERS[kind](tmp_path, seed=1)
    engine, request = await loaded_engine(model), request_of(4, 5, 6)
    await engine.generate(request)
    await refit(engine, tensors_of(changed), Version(0, 1))
    fresh = await (await loaded_engine(changed)).generate(request)
    for ours, theirs in zip(await engine.generate(request), fresh, strict=True):
        assert (ours.actions == theirs.actions).all() and (ours.logprobs == theirs.logprobs).all()


async def test_a_sample_goes_on_across_a_refit_on_a_recomputed_cache(kind, model, tmp_path):
    changed = WRITERS[kind](tmp_path, seed=1)
    engine, tensors = await loaded_engine(model), tensors_of(changed)
    long = request_of(4, 5, 6, max_length=120, ignore_stop=True)
    running = asyncio.create_task(engine.generate(long))
    await engine.generate(request_of(8, max_length=3))
    await refit(engine, tensors, Version(0, 1))
    for sample in await running:
        switch = int((sample.versions[:, 1] == 0).sum())
        assert 0 < switch < len(sample) and (sample.versions[switch:] == (0, 1)).all()
        assert_matches(Reference(model), long, sample, slice(switch))
        assert_matches(Reference(changed), long, sample, slice(switch, None))


async def test_a_group_that_waits_for_room_goes_on_as_if_it_had_not(models, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_HEADROOM", 8)
    model, changed = models["qwen3"], WRITERS["qwen3"](tmp_path, seed=1)
    engine = await loaded_engine(model, cache_tokens=10 * PAGE)
    requests = [request_of(4, i, seeds=(i, 9), max_length=110, ignore_stop=True) for i in range(3)]
    running = asyncio.gather(*map(engine.generate, requests))
    while not any(job.samples for job in engine._scheduler._waiting.copy()):
        await engine._in_turn(lambda: None)
    await refit(engine, tensors_of(changed), Version(0, 1))
    for request, samples in zip(requests, await running, strict=True):
        for sample in samples:
            switch = int((sample.versions[:, 1] == 0).sum())
            assert PAGE - 8 <= switch < len(sample) == 110
            assert_matches(Reference(model), request, sample, slice(switch))
            assert_matches(Reference(changed), request, sample, slice(switch, None))
    assert not engine._scheduler._pages.table.any()


async def test_an_engine_that_takes_turns_holds_no_memory_between_them(model):
    def held():
        return sum(t.untyped_storage().nbytes() for t in engine._visitor.decoder._held)

    engine, request = new_engine(model, turns=True), request_of(4, 5)
    for _ in range(2):
        assert held() == 0
        await refit(engine, tensors_of(model))
        assert_matches(Reference(model), request, (await engine.generate(request))[0])
        await engine.forget()


async def test_refuses_to_generate_without_weights(models):
    with pytest.raises(NoWeightsError):
        await new_engine(models["qwen3"]).generate(request_of(4))


async def test_a_group_that_can_never_fit_is_refused(models):
    engine = await loaded_engine(models["qwen3"], tokens=192)
    with pytest.raises(EngineError, match=r"needs 256 cached tokens.*engine\.cache_tokens"):
        await engine.generate(request_of(4))


async def test_a_cancelled_group_frees_its_room(models):
    engine = await loaded_engine(models["qwen3"], tokens=448)
    whole_cache = request_of(4, max_length=100, ignore_stop=True)
    abandoned = [asyncio.create_task(engine.generate(whole_cache)) for _ in range(3)]
    await asyncio.sleep(0.01)
    for task in abandoned:
        task.cancel()
    assert [len(sample) for sample in await engine.generate(whole_cache)] == [100] * 3


async def test_temperature_zero_is_greedy(models):
    engine = await loaded_engine(models["llama"])
    first, *others = await engine.generate(request_of(4, 5, temperature=0))
    assert all((first.actions == other.actions).all() for other in others)


def test_temperature_divides_the_logits():
    choice, logprob = draw(
        torch.tensor([[[2.0, 1.0, 0.0]]]), torch.tensor([0.5]), torch.zeros(1, 1, 2).double()
    )
    assert (choice.item(), logprob.item()) == (0, pytest.approx(-0.143, abs=5e-4))


def test_draws_follow_the_softmax_across_blocks():
    probabilities = {0: 0.1, 511: 0.2, 512: 0.3, 700: 0.15, 1025: 0.25}
    logits, count = torch.full((1026,), -60.0), 8000
    for choice, probability in probabilities.items():
        logits[choice] = math.log(probability) + 3
    uniforms = torch.from_numpy(random_stream(0, count, 1))
    choices, logprobs = draw(logits.expand(count, 1, -1), torch.ones(count), uniforms)
    assert set(choices.flatten().tolist()) == set(probabilities)
    for choice, probability in probabilities.items():
        assert (choices == choice).float().mean() == pytest.approx(probability, abs=0.02)
        np.testing.assert_allclose(logprobs[choices == choice].exp(), probability, rtol=1e-5)


@given(st.lists(st.integers(1, 30), max_size=30), st.randoms(use_true_random=False))
def test_slots_never_overlap_and_all_come_back(sizes, random):
    slots, held = Slots(100), []
    for size in sizes:
        if start := slots.take(size):
            held.append((start, size))
        used = [slot for start, size in held for slot in range(start, start + size)]
        assert len(used) == len(set(used)) and set(used) <= set(range(PAGE, PAGE + 100))
        if held and random.random() < 0.4:
            slots.give_back(*held.pop(random.randrange(len(held))))
    for run in held:
        slots.give_back(*run)
    assert slots.take(100) == PAGE
