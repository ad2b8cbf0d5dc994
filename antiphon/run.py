"""Wires a run: the cluster, the Serve apps, the actors and the Ray Train job."""

import asyncio
import dataclasses
import math
import uuid
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from typing import Any

from placement.cluster import cluster, count_gpus  # isort: skip (configures Ray first)

import ray

from actors.rollouts import Rollouts
from actors.trainer.job import Job, Reinforcement
from actors.trainer.launch import launch
from actors.weight_sync import WeightSync
from antiphon import prepare
from antiphon.progress import follow, say
from deployments import apps
from deployments.client import call
from deployments.policy import Policy
from deployments.reward import Scorer
from placement.plan import Plan, Seat, make_plan
from runtime.config.run import Settings
from runtime.engines.base import EngineSpec
from runtime.errors import RewardError, SettingsError
from runtime.storage.run_folder import RunFolder
from runtime.trajectory import Version


def train(settings: Settings) -> None:
    inputs = prepare.check_inputs(settings)
    plan = make_plan(settings, count_gpus())
    family = prepare.check_model(settings, download=True)
    for reward in settings.rewards:
        reward.download()
    folder = RunFolder(settings.output)
    with folder.claim(settings, prepare.fingerprints(settings, family)), ExitStack() as stack:
        restored = folder.last_checkpoint
        evaluated = (folder.evaluations.last() or {}).get("step", -1) >= restored
        if restored > settings.steps or (
            restored == settings.steps and (evaluated or not inputs.held_out)
        ):
            say(f"{folder.path} already holds {restored} steps. Raise `steps` to go on.")
            return
        if restored:
            say(f"resuming from step {restored}")
        folder.rewind(restored)
        start = Version(
            folder.ledger.begin_incarnation(restored, inputs.prompts.__getitem__), restored
        )
        demonstrations = None if folder.warm_start.exists() else inputs.demonstrations
        if demonstrations:
            folder.sft.cut_from(0)

        is_private = stack.enter_context(cluster())
        name = _run_name(settings)
        rollouts = _actor(
            stack, Rollouts, f"{name}-rollouts", settings, inputs.prompts, inputs.held_out, restored
        )
        sync = _actor(stack, WeightSync, f"{name}-weight-sync", settings.refit, rollouts)
        job = Job(settings, plan.device, demonstrations, Reinforcement(start, rollouts, sync))
        ended = launch(job, name)
        apps.start_serve()
        seats = _unless(ended, sync.seats.remote().future(), settings, "Ray Train's workers")
        policies, scorers = _apps(settings, inputs, plan, seats, name)
        if not is_private:
            stack.callback(apps.remove, [*policies, *scorers])
        handles = apps.deploy(policies | scorers)
        asyncio.run(_rewards_ready([handles[app] for app in scorers], settings))
        replicas = {app: handles[app] for app in policies}
        ray.get(rollouts.connect.remote(replicas, [handles[app] for app in scorers]))
        ray.get(sync.connect.remote(replicas))
        follow(ended, settings, warms_up=bool(demonstrations), trains=True)


def sft(settings: Settings) -> None:
    family = prepare.check_model(settings, download=False)
    demonstrations = prepare.check_demonstrations(settings, family)
    plan = make_plan(settings, count_gpus())
    family = prepare.check_model(settings, download=True)
    folder = RunFolder(settings.output)
    with folder.claim(settings, prepare.fingerprints(settings, family)):
        if not folder.warm_start.exists():
            folder.sft.cut_from(0)
            with cluster():
                job = Job(settings, plan.device, demonstrations, None)
                follow(launch(job, _run_name(settings)), settings, warms_up=True, trains=False)


def _run_name(settings: Settings) -> str:
    readable = "".join(c if c.isascii() and c.isalnum() else "-" for c in settings.output.name)
    return f"{readable[:32]}-{uuid.uuid4().hex[:6]}"


def _actor(stack: ExitStack, kind: type, name: str, *arguments: Any) -> Any:
    actor: Any = ray.remote(kind).options(name=name, num_cpus=0).remote(*arguments)
    stack.callback(ray.kill, actor)
    return actor


def _unless[T](ended: Future[None], awaited: Future[T], settings: Settings, what: str) -> T:
    """Waits for `awaited`, unless the job fails first."""
    futures: list[Future[Any]] = [ended, awaited]
    if not wait(futures, settings.refit.start_timeout, FIRST_COMPLETED).done:
        raise SettingsError(f"{what} did not start in refit.start_timeout seconds")
    if ended.done():
        ended.result()
    return awaited.result()


def _apps(
    settings: Settings, inputs: prepare.Inputs, plan: Plan, seats: Sequence[Seat], name: str
) -> tuple[dict[str, apps.App], dict[str, apps.App]]:
    rollout, engine = settings.rollout, settings.engine
    groups = math.ceil(rollout.prompts * (rollout.max_staleness + 1) / engine.replicas)
    group = max(rollout.group, settings.eval.samples if inputs.held_out else 0)
    groups = min(groups, engine.max_batch // group)
    longest = max(data.longest for data in (inputs.prompts, inputs.held_out) if data)
    spec = EngineSpec(
        settings.model,
        engine,
        plan.device,
        settings.deterministic,
        samples=groups * group,
        tokens=groups * (longest + group * rollout.max_length),
        refit=settings.refit,
    )
    policies = {
        f"{name}-policy-{index}": apps.App(
            Policy, (dataclasses.replace(spec, replica=index),), seats[rank]
        )
        for index, rank in enumerate(plan.engine_ranks)
    }
    scorers = {
        f"{name}-reward-{index}": apps.App(
            Scorer,
            (reward, "cpu" if rank is None else plan.device, settings.deterministic),
            None if rank is None else seats[rank],
        )
        for index, (reward, rank) in enumerate(
            zip(settings.rewards, plan.reward_ranks, strict=True)
        )
    }
    return policies, scorers


async def _rewards_ready(scorers: Sequence[apps.Handle], settings: Settings) -> None:
    try:
        async with asyncio.timeout(settings.refit.start_timeout):
            await asyncio.gather(*(call(scorer, "ready") for scorer in scorers))
    except TimeoutError:
        raise RewardError("a reward did not load in refit.start_timeout seconds") from None
