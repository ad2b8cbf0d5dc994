"""The apps that a recipe needs, by role."""

import hashlib
from collections.abc import Mapping
from typing import Any

from deployments.apps import App
from deployments.gateway import AgentGateway
from deployments.policy import Policy
from deployments.reward import Scorer
from placement.plan import Plan
from runtime.config.run import Settings
from runtime.engines.base import EngineSpec
from runtime.user_code import fingerprint_code


def apps_of(
    settings: Settings, plan: Plan, longest_prompt: int, model: str, code: Mapping[str, str]
) -> dict[str, App]:
    """`model` stands for all of the model that a refit does not replace.

    `code` has the fingerprints that the user's code must have when a replica loads it.
    """

    def code_of(*references: str | None) -> dict[str, str]:
        return {key: code[key] for key in code if key in references}

    rollout, engine = settings.rollout, settings.engine
    device = plan.device
    shared = device, settings.deterministic
    refit = settings.refit.model_dump_json(include={"cumem", "timeout", "verify_every"})
    family = settings.model.family and fingerprint_code(settings.model.family)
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
        identity = model, family, settings.model.dtype, engine.model_dump_json(), refit
        apps[f"policy-{replica}"] = _app(
            Policy, (spec, code_of(settings.model.family)), *identity, *shared
        )
    for index, reward in enumerate(settings.all_rewards):
        place = device if reward.uses_model else "cpu"
        arguments = (
            reward,
            place,
            settings.deterministic,
            code_of(getattr(reward, "function", None)),
        )
        identity_json = reward.model_dump_json(exclude={"name", "weight"})
        apps[f"reward-{index}"] = _app(Scorer, arguments, identity_json, *shared)
    if settings.agent:
        own = code_of(settings.agent.function, settings.model.family)
        given = settings.agent, settings.model, own
        apps["agent"] = App(AgentGateway, given, "Gateway", patience=20)
    return apps


def _app(kind: type, arguments: tuple[Any, ...], *identity: object) -> App:
    digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:12]
    return App(kind, arguments, f"{kind.__name__}-{digest}")
