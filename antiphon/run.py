"""Wires a run: the cluster, the Serve apps, the actors and the Ray Train job."""

import uuid
from collections.abc import Collection, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from placement.cluster import cluster, free_gpus, has_gpus, own_node  # isort: skip (configures Ray first)

import ray
from ray.exceptions import RayActorError

from actors.janitor import Janitor
from actors.rollouts import Rollouts
from actors.trainer.job import Job, Reinforcement
from actors.trainer.launch import launch
from actors.weight_sync import WeightSync
from antiphon import prepare, serving
from antiphon.failures import explained
from antiphon.progress import follow, say
from antiphon.restarts import Restarts
from deployments import apps
from placement.plan import Plan, Seat, make_plan
from placement.sharing import prove_shared, refuse_disposable
from runtime.config.run import Settings
from runtime.data.dataset import Dataset
from runtime.errors import SettingsError, Terminated
from runtime.storage.run_folder import RunFolder
from runtime.trackers import trackers
from runtime.trajectory import Version
from runtime.user_code import source_file


def train(settings: Settings) -> None:
    refuse_disposable(settings.output)
    settings = RunFolder(settings.output).adopt_warm_start(settings)
    inputs = prepare.check_inputs(settings)
    for reward in settings.all_rewards:
        reward.download()
    with explained(settings.output), ExitStack() as stack:
        supervised = inputs.demonstrations[0] if inputs.demonstrations else None
        folder = _claim(settings, stack, inputs.prompts, inputs.held_out, supervised)
        for remark in folder.checkpoints.set_aside_damaged():
            say(remark)
        if _is_finished(folder, settings):
            say(f"{folder.path} holds {folder.last_checkpoint} steps. Raise `steps` to go on.")
            return
        is_private = _join_cluster(settings, stack)
        restarts = Restarts(settings, folder, len(inputs.prompts))
        while not _is_finished(folder, settings):
            with restarts.after_a_death(), explained(settings.output), ExitStack() as start:
                _train(settings, inputs, folder.hand_over(), is_private, start)


def sft(settings: Settings) -> None:
    refuse_disposable(settings.output)
    backend = prepare.check_model(settings, download=False)
    demonstrations = prepare.check_demonstrations(settings, backend)
    with explained(settings.output), ExitStack() as stack:
        folder = _claim(settings, stack, demonstrations[0] if demonstrations else None)
        if not folder.warm_start.exists():
            folder.sft.cut_from(0)
            _join_cluster(settings, stack)
            plan = make_plan(settings, has_gpus=has_gpus())
            plan = plan.without(plan.spots)
            with serving.admission(plan, settings):
                plan.check_fit(free_gpus())
                job = Job(settings, folder, plan.device, demonstrations, None)
                ended = launch(job, _run_name(settings))
                # Its first step shows that the trainer holds its GPUs.
                while plan.gpus and not folder.sft.last() and not wait([ended], 1).done:
                    pass
            follow(ended, settings, folder, warms_up=True)


def _train(
    settings: Settings,
    inputs: prepare.Inputs,
    folder: RunFolder,
    is_private: bool,
    stack: ExitStack,
) -> None:
    """One start: everything but the cluster is new, and ends with `stack`."""
    plan = make_plan(settings, has_gpus=has_gpus())
    wanted = serving.apps_for(settings, inputs, plan)
    borrowed, remark = serving.borrow(settings, wanted, stack)
    if borrowed or remark:
        say(remark or f"using {', '.join(borrowed.values())}")
    plan, run = plan.without(borrowed), _run_name(settings)
    private = {role: f"antiphon-{run}-{role}" for role in plan.spots}

    with serving.admission(plan, settings):
        plan.check_fit(free_gpus())
        stack.push(partial(_remove_apps, private.values(), is_private))
        start = _rewind(folder)
        track = stack.enter_context(trackers(settings, folder))
        data = inputs.prompts, inputs.held_out
        rollouts = _actor(stack, Rollouts, run, settings, folder, *data, start.step, run)
        sync = _actor(stack, WeightSync, run, settings.refit, rollouts)
        if not is_private:
            say(f"in Ray's dashboard and metrics this is {run}")
            ray.remote(Janitor).options(
                name=f"{run}-Janitor", namespace="antiphon", lifetime="detached", num_cpus=0
            ).remote(rollouts, list(private.values()))
        demonstrations = None if folder.warm_start.exists() else inputs.demonstrations
        reinforcement = Reinforcement(start, rollouts, sync)
        ended = launch(Job(settings, folder, plan.device, demonstrations, reinforcement), run)
        apps.start_serve()
        seats = _seats(ended, sync, settings)
        _place(plan, seats, wanted, private, settings)

    names = {role: (borrowed | private)[role] for role in wanted}
    policies = {role: name for role, name in names.items() if role.startswith("policy")}
    serving.wait_until_loaded({r: name for r, name in names.items() if r not in policies}, settings)
    handles = {role: apps.handle_of(name) for role, name in names.items()}
    ray.get(rollouts.connect.remote(handles, rollouts))
    ray.get(sync.connect.remote({name: handles[role] for role, name in policies.items()}))

    def look() -> list[str]:
        track()
        return list(ray.get(sync.notices.remote()))

    try:
        follow(ended, settings, folder, bool(demonstrations), look)
    except Terminated:
        if folder.metrics.last():
            say("writing a checkpoint; a second signal stops at once")
            rollouts.stop.remote()
            wait([ended], settings.checkpoint.grace)
        raise


def _remove_apps(names: Collection[str], is_private: bool, _: Any, error: Any, __: Any) -> None:
    """Unless the cluster is about to end. The next start, or run, may want these GPUs at once."""
    if not is_private or isinstance(error, Exception):
        with suppress(RayActorError):
            apps.remove(names)


def _claim(settings: Settings, stack: ExitStack, *datasets: Dataset | None) -> RunFolder:
    backend = prepare.check_model(settings, download=True)
    fingerprints = prepare.fingerprints(settings, backend, *datasets)
    folder = stack.enter_context(RunFolder(settings.output).claim(settings, fingerprints))
    backend.complete([data for data in datasets if data], settings)
    return folder


def _is_finished(folder: RunFolder, settings: Settings) -> bool:
    if folder.last_checkpoint != settings.steps or not settings.data.eval:
        return folder.last_checkpoint >= settings.steps
    return (folder.evaluations.last() or {}).get("step") == settings.steps


def _rewind(folder: RunFolder) -> Version:
    if restored := folder.last_checkpoint:
        say(f"resuming from step {restored}")
    folder.rewind(restored)
    for file in folder.shortened_logs(restored):
        say(f"{file} is truncated or corrupt, so it will lack some steps before {restored}")
    if not folder.warm_start.exists():
        folder.sft.cut_from(0)
    return Version(folder.ledger.begin_incarnation(restored), restored)


def _join_cluster(settings: Settings, stack: ExitStack) -> bool:
    is_private = stack.enter_context(cluster())
    if is_private:
        stack.callback(apps.disconnect)
    model, family = Path(settings.model.path), settings.model.family
    read_everywhere = [model, source_file(family) if family else None]
    prove_shared(settings.output, [path for path in read_everywhere if path and path.exists()])
    return is_private


def _run_name(settings: Settings) -> str:
    readable = "".join(c if c.isascii() and c.isalnum() else "-" for c in settings.output.name)
    return f"run-{readable[:32]}-{uuid.uuid4().hex[:6]}"


def _actor(stack: ExitStack, kind: type, run: str, *arguments: Any) -> Any:
    name = f"{run}-{kind.__name__}"
    # However many calls of agents wait there, the trainer's must get in.
    options: Any = ray.remote(kind).options(name=name, num_cpus=0, max_concurrency=1_000_000)
    actor: Any = options.remote(*arguments)
    stack.callback(ray.kill, actor)
    return actor


def _seats(ended: Future[None], sync: Any, settings: Settings) -> Sequence[Seat]:
    seats: Future[Any] = sync.seats.remote().future()
    if not wait([ended, seats], settings.refit.start_timeout, FIRST_COMPLETED).done:
        raise SettingsError("Ray Train's workers did not start in refit.start_timeout seconds")
    if ended.done():
        ended.result()
    found: Sequence[Seat] = seats.result()
    return found


def _place(
    plan: Plan,
    seats: Sequence[Seat],
    wanted: dict[str, apps.App],
    names: dict[str, str],
    settings: Settings,
) -> None:
    # Where the trainer landed decides what is left for the others.
    plan.check_fit(free_gpus(), seats)
    options = {role: spot.actor_options(seats, own_node()) for role, spot in plan.spots.items()}
    apps.deploy({names[role]: (wanted[role], options[role]) for role in options})
    apps.wait_until_placed(list(names.values()), settings.refit.start_timeout)
