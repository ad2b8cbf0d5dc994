"""Named serving apps, which outlive a driver."""

import asyncio
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any

from placement.cluster import free_gpus, has_gpus, joined_cluster  # isort: skip

from antiphon import prepare
from deployments import apps
from deployments.catalogue import apps_of
from deployments.client import call
from placement.plan import Plan, make_plan
from placement.sharing import claim
from runtime.config.run import Settings
from runtime.errors import SettingsError

_PREFIX = "antiphon-serve-"
# Long enough for Ray to notice that the last holder has died.
_CLAIM_SECONDS = 10


def up(settings: Settings) -> dict[str, Any]:
    """Starts the recipe's engines and reward models. Those that are already up stay as they are."""
    busy = "another `antiphon serve up` is still starting"
    with joined_cluster(), claim("serve-up", settings.refit.start_timeout, busy):
        inputs = prepare.check_inputs(settings)
        prepare.check_model(settings, download=True)  # The weights are part of an app's identity.
        plan = make_plan(settings, has_gpus=has_gpus(), serving=True)
        engine = settings.engine
        # Later runs may take larger steps than this recipe, so the engines hold a full batch.
        full = settings.rollout.model_copy(update={"prompts": engine.max_batch * engine.replicas})
        wanted = apps_for(settings.model_copy(update={"rollout": full}), inputs, plan)
        names = {role: f"{_PREFIX}{settings.serve.name}-{role}" for role in plan.spots}
        existing = apps.running(_PREFIX)
        for role, name in names.items():
            if name in existing and existing[name]["identity"] != wanted[role].identity:
                raise SettingsError(
                    f"'{settings.serve.name}' is already served, with other settings. Run "
                    f"`antiphon serve down {settings.serve.name}`, or choose another serve.name."
                )
        plan = plan.without([role for role, name in names.items() if name in existing])
        started = [names[role] for role in plan.spots]
        apps.start_serve()
        with ExitStack() as undo:
            undo.callback(apps.remove, started)
            with admission(plan, settings):
                plan.check_fit(free_gpus())
                apps.deploy(
                    {
                        names[r]: (wanted[r], spot.actor_options(()))
                        for r, spot in plan.spots.items()
                    }
                )
                apps.wait_until_placed(started, settings.refit.start_timeout)
            wait_until_loaded({role: names[role] for role in plan.spots}, settings)
            undo.pop_all()
        return apps.running(_PREFIX)


def status() -> dict[str, Any]:
    with joined_cluster():
        return apps.running(_PREFIX)


def down(name: str | None) -> list[str]:
    """Removes the apps served as `name`, or all of them, unless a run is training one."""
    with joined_cluster(), ExitStack() as claims:
        served = {app: app.removeprefix(_PREFIX).rsplit("-", 2)[0] for app in apps.running(_PREFIX)}
        chosen = [app for app, served_as in served.items() if name in (None, served_as)]
        if name and not chosen:
            raise SettingsError(f"nothing is served as '{name}'; see `antiphon serve status`")
        for served_as in {served[app] for app in chosen}:
            claims.enter_context(_claim_policy(served_as))
        apps.remove(chosen)
        return chosen


def apps_for(settings: Settings, inputs: prepare.Inputs, plan: Plan) -> dict[str, apps.App]:
    longest = prepare.longest_prompt(settings, inputs.backend, inputs.prompts, inputs.held_out)
    return apps_of(settings, plan, longest, inputs.backend.identity(settings), inputs.code)


def borrow(
    settings: Settings, wanted: Mapping[str, apps.App], claims: ExitStack
) -> tuple[dict[str, str], str | None]:
    """Returns the served apps that a run can use, by role, and a remark if it passed any over.

    A reward may come from any name. A policy is held for this run until `claims` closes.
    """
    served = {name: app["identity"] for name, app in apps.running(_PREFIX).items()}
    by_identity = {identity: name for name, identity in served.items()}
    found, passed_over = {}, False
    for role, app in wanted.items():
        name = f"{_PREFIX}{settings.serve.name}-{role}"
        if not role.startswith("policy"):
            name = by_identity.get(app.identity, "")
        if served.get(name) == app.identity:
            found[role] = name
        passed_over |= name in served and role not in found
    if any(role.startswith("policy") for role in found):
        claims.enter_context(_claim_policy(settings.serve.name))
    for url in settings.engine.urls:
        claims.enter_context(claim(url, _CLAIM_SECONDS, f"another run is training through {url}"))
    remark = f"'{settings.serve.name}' is served with other settings, so this run starts its own"
    return found, remark if passed_over else None


def admission(plan: Plan, settings: Settings) -> AbstractContextManager[None]:
    """Runs take their GPUs one run at a time, so two can never each hold half and wait."""
    if not plan.gpus:
        return nullcontext()
    return claim("gpu-admission", settings.refit.start_timeout, "another run is stuck taking GPUs")


def wait_until_loaded(names: Mapping[str, str], settings: Settings) -> None:
    """Takes apps by role, and raises the error of any whose model cannot be loaded."""
    handles = {name: (role, apps.handle_of(name)) for role, name in names.items()}

    async def wait(name: str) -> None:
        role, handle = handles[name]
        try:
            async with asyncio.timeout(settings.refit.start_timeout):
                await call(handle, "describe" if role.startswith("policy") else "ready")
        except TimeoutError:
            raise SettingsError(f"{name} did not load in refit.start_timeout seconds") from None

    async def wait_for_all(names: Collection[str]) -> None:
        await asyncio.gather(*map(wait, names))

    asyncio.run(wait_for_all(handles))


def _claim_policy(name: str) -> AbstractContextManager[None]:
    refusal = f"another run is training the policy served as '{name}'. Wait, or set serve.name."
    return claim(f"{_PREFIX}{name}", _CLAIM_SECONDS, refusal)
