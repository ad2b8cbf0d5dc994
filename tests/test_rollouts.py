"""The Rollouts actor, with real replicas, in this process."""

import asyncio
from pathlib import Path
from types import SimpleNamespace

import pytest

import actors.rollouts
from actors.rollouts import Rollouts
from actors.sampler import _persist
from antiphon import prepare
from deployments.catalogue import apps_of
from deployments.client import Local
from placement.plan import make_plan
from runtime.agents.capture import Admission
from runtime.bounds import Turns
from runtime.data import order
from runtime.errors import EngineError, ReplicaLostError, SettingsError
from runtime.recipe import load_recipe
from runtime.storage.run_folder import RunFolder
from tests.support.agents import AGENTS, client_of, write_chat_model
from tests.support.parts import FIRST, request_of
from tests.support.runs import REWARDS, lines, write_recipe
from tests.support.wiring import Driver, new_policy


async def started(recipe, *overrides, meddle=lambda parts: None):
    settings = load_recipe(recipe, overrides)
    inputs, plan = prepare.check_inputs(settings), make_plan(settings, has_gpus=False)
    apps = apps_of(settings, plan, 200, "", inputs.code)
    parts = {role: app.kind(*app.arguments) for role, app in apps.items()}
    await Driver(Path(settings.model.path), parts["policy-0"]).publish(FIRST)
    meddle(parts)
    settings.output.mkdir(exist_ok=True)
    rollouts = Rollouts(
        settings, RunFolder(settings.output), inputs.prompts, inputs.held_out, 0, ""
    )
    await rollouts.connect({role: Local(part) for role, part in parts.items()}, Local(rollouts))
    await rollouts.publish(FIRST)
    return rollouts


async def groups_of(rollouts):
    groups = []
    while not (wave := await rollouts.wave(0)).is_last:
        groups += wave.groups
    return sorted(groups + wave.groups, key=lambda group: group.slot)


def rows(position, count, skipped=()):
    draws = order.draws(0, 8, position, skipped)
    return [next(draws).row for _ in range(count)]


async def test_flat_groups_are_replaced_and_a_resume_finds_the_same_ones(tmp_path, models):
    rollout = {"prompts": 6, "group": 8, "replace_flat": 2}
    recipe = write_recipe(tmp_path, models["qwen3"], reward="flat_on_even_rows", rollout=rollout)
    groups = await groups_of(rollouts := await started(recipe))
    tries = [rows(slot, 3) for slot in range(6)]
    expected = [next((row for row in tried if row % 2), tried[-1]) for tried in tries]
    assert [group.prompt.id for group in groups] == expected != [tried[0] for tried in tries]
    line = await rollouts.record(0, {})
    assert line["replaced_groups"] == len(list(tmp_path.glob("run/ledger/*/*"))) - 6 > 0
    assert line["first_draw_reward"] > line["reward"] and line["samples"] == 48

    def no_engine(parts):
        parts["policy-0"].generate = None

    again = await groups_of(await started(recipe, meddle=no_engine))
    assert [group.scores for group in again] == [group.scores for group in groups]


@pytest.mark.parametrize(("most_bytes", "sizes"), [(1, [1] * 5), (2 * 2 * 3 * 4, [2, 2, 1])])
async def test_a_large_step_goes_to_the_trainer_in_bounded_waves(
    most_bytes, sizes, tmp_path, models, monkeypatch
):
    monkeypatch.setattr(actors.rollouts, "_WAVE_BYTES", most_bytes)
    rollout = {"prompts": 5, "group": 2, "max_length": 3, "ignore_stop": True}
    recipe = write_recipe(tmp_path, models["qwen3"], rollout=rollout)
    rollouts = await started(recipe, "placement.take_turns=true")
    waves = [await rollouts.wave(0) for _ in sizes]
    assert [len(wave.groups) for wave in waves] == sizes
    assert [group.slot for wave in waves for group in wave.groups] == list(range(5))
    assert waves[-1].is_last and not any(wave.is_last for wave in waves[:-1])


async def test_a_replica_that_replaces_a_dead_one_refuses_a_reward_edited_since(tmp_path, models):
    (file := tmp_path / "mine.py").write_text("def f(sample): return 1")
    recipe = write_recipe(tmp_path, models["qwen3"])
    settings = load_recipe(recipe, [f"rewards.0.function={file}:f"])
    plan, code = make_plan(settings, has_gpus=False), prepare.check_inputs(settings).code
    app = apps_of(settings, plan, 200, "", code)["reward-0"]
    await app.kind(*app.arguments).ready()
    file.write_text("def f(sample): return 2")
    with pytest.raises(SettingsError, match="edited during the run"):
        await app.kind(*app.arguments).ready()


async def test_a_group_whose_scores_mostly_failed_is_not_kept_for_a_resume(tmp_path, models):
    (file := tmp_path / "flaky.py").write_text(
        "import itertools\ncalls = itertools.count()\nf = lambda sample: 1 / (next(calls) == 0)"
    )
    recipe = write_recipe(tmp_path, models["qwen3"], rollout={"prompts": 1})
    (group,) = await groups_of(await started(recipe, f"rewards.0.function={file}:f"))
    failures = [score.failure for score in group.scores if score.failure]
    assert len(failures) == 3 and failures[0].endswith("by zero at flaky.py:3")
    assert not list(tmp_path.glob("run/ledger/*/*"))


async def test_a_prompt_that_kills_the_engine_is_told_from_its_company_and_set_aside(
    tmp_path, models
):
    recipe = write_recipe(tmp_path, models["qwen3"], rollout={"prompts": 4})
    (killer,) = rows(2, 1)

    def fragile(parts):
        generate, inside = parts["policy-0"].generate, set()

        async def dying(request):
            inside.add(request.prompt.id)
            await asyncio.sleep(0.02)
            is_hit = killer in inside
            await asyncio.sleep(0.02)
            inside.discard(request.prompt.id)
            if is_hit:
                raise ReplicaLostError("it died")
            return await generate(request)

        parts["policy-0"].generate = dying

    with pytest.raises(EngineError, match=rf"on prompt {killer},.*data\.skip=\[{killer}\]"):
        await groups_of(await started(recipe, meddle=fragile))
    groups = await groups_of(await started(recipe, f"data.skip=[{killer}]", meddle=fragile))
    assert [group.prompt.id for group in groups] == [rows(i, 1, [killer])[0] for i in range(4)]


async def test_a_call_that_cannot_be_staged_fails_alone(tmp_path, models):
    await Driver(models["qwen3"], policy := new_policy(models["qwen3"])).publish(FIRST)
    (tmp_path / "blocked").touch()
    places = [RunFolder(tmp_path / name).ledger.staging(0) for name in ("blocked", "run")]
    request, admission = request_of(4, 5, seeds=[1]), Admission("attempt", "call", None)
    (sample,) = await policy.generate(request)
    calls = [
        SimpleNamespace(request=request, admission=admission, staging=p, stops=()) for p in places
    ]
    failed, (coords, _) = policy._stage([(call, sample) for call in calls])
    assert isinstance(failed, OSError)
    assert places[1].read(coords.staging_key).sampled == sample.actions[:, 0].tolist()


async def test_the_wait_for_a_turn_is_not_held_against_a_prompt():
    async def answer():
        return 7

    async with (turns := Turns(1)).take():
        waiting = asyncio.create_task(_persist(answer, turns, None, "the engine", seconds=0.01))
        await asyncio.sleep(0.05)
    assert await waiting == 7


async def test_an_evaluation_has_its_own_rewards_and_the_best_asks_for_a_checkpoint(
    tmp_path, models
):
    judge = [{"kind": "python", "function": f"{REWARDS}:flat_on_even_rows"}]
    evaluation = {"rewards": judge, "max_length": 2, "temperature": 0}
    recipe = write_recipe(tmp_path, models["qwen3"], data={"eval": "train.jsonl"}, eval=evaluation)
    rollouts = await started(recipe)
    while not (wave := await rollouts.wave(0)).is_last:
        assert not wave.wants_checkpoint
    (summary,), trained = lines(tmp_path / "run", "eval"), await rollouts.record(0, {})
    assert wave.wants_checkpoint and summary["length"] <= 2 < trained["length"]
    assert "low_words/reward" in trained.keys() - summary.keys()
    assert summary["reward"] == summary["flat_on_even_rows/reward"]


async def test_the_sealed_attempts_of_an_unfinished_group_are_kept(tmp_path):
    played, is_first_start = [], True

    async def agent(task):
        played.append(task.seed)
        await client_of(task).chat.completions.create(model="", messages=task.messages)
        if is_first_start and task.seed == played[0]:
            await asyncio.sleep(600)
        return 1

    AGENTS["test"] = agent
    recipe = write_recipe(
        tmp_path,
        write_chat_model(tmp_path / "model"),
        rollout={"prompts": 1},
        agent={"function": "tests.support.agents:dispatch"},
    )
    (tmp_path / "train.jsonl").write_text('{"prompt": "hello", "agent": "test"}')
    first = await started(recipe)
    while len(list(tmp_path.glob("run/ledger/*/*.group"))) < 3:
        await asyncio.sleep(0.01)
    for task in list(first._tasks):
        task.cancel()
    is_first_start = False
    (group,) = await groups_of(await started(recipe))
    assert len(group.samples) == len(set(played)) == 4 and played[4:] == played[:1]
