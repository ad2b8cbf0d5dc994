"""The apps that a recipe needs, by role."""

import hashlib
from typing import Any

from deployments.apps import App
from deployments.gateway import AgentGateway
from deployments.policy import Policy
from deployments.reward import Scorer
from placement.plan import Plan
from runtime.config.run import Settings
from runtime.engines.base import EngineSpec


def apps_of(settings: Settings, plan: Plan, longest_prompt: int, model: str) -> dict[str, App]:
    """`model` stands for all of the model that a refit does not replace."""
    rollout, engine = settings.rollout, settings.engine
    device = plan.device
    shared = device, settings.deterministic
    refit = settings.refit.model_dump_json(include={"cumem", "timeout", "verify_every"})
    apps = {}
    for replica in range(engine.replicas):
        shares_gpu = plan.spots[f"policy-{replica}"].beside is not None
        spec = EngineSpec(
            settings.model,
            engine,
            *shared,
            *settings.engine_size(longest_prompt),
            shares_gpu=shares_gpu,
            takes_turns=shares_gpu and settings.placement.take_turns,
            replica=replica,
            refit=settings.refit,
            flow=settings.flow,
            lora=settings.train.lora,
            seed=settings.seed,
            sample_seconds=rollout.timeout,
        )
        identity = model, settings.model.dtype, engine.model_dump_json(), refit
        apps[f"policy-{replica}"] = _app(Policy, (spec,), *identity, *shared)
    for index, reward in enumerate(settings.all_rewards):
        arguments = reward, device if reward.uses_model else "cpu", settings.deterministic
        identity_json = reward.model_dump_json(exclude={"name", "weight"})
        apps[f"reward-{index}"] = _app(Scorer, arguments, identity_json, *shared)
    if settings.agent:
        apps["agent"] = App(AgentGateway, (settings.agent, settings.model), "Gateway", patience=20)
    return apps


def _app(kind: type, arguments: tuple[Any, ...], *identity: object) -> App:
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return App(kind, arguments, f"{kind.__name__}-{digest}")
