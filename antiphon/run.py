"""Wires a run: the cluster, the Serve apps, the actors and the Ray Train job."""

import uuid
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from placement.cluster import cluster, free_gpus, has_gpus  # isort: skip (configures Ray first)

import ray

from actors.janitor import Janitor
from actors.rollouts import Rollouts
from actors.trainer.job import Job, Reinforcement
from actors.trainer.launch import launch
from actors.weight_sync import WeightSync
from antiphon import prepare, serving
from antiphon.failures import explained
from antiphon.progress import follow, say
from deployments import apps
from placement.plan import Plan, Seat, make_plan
from placement.sharing import prove_shared, refuse_disposable
from runtime.config.run import Settings
from runtime.data.dataset import Dataset
from runtime.errors import ProcessLostError, SettingsError
from runtime.storage.run_folder import RunFolder
from runtime.trajectory import Version


def train(settings: Settings) -> None:
    refuse_disposable(settings.output)
    settings = RunFolder(settings.output).adopt_warm_start(settings)
    inputs = prepare.check_inputs(settings)
    for reward in settings.rewards:
        reward.download()
    with ExitStack() as stack:
        supervised = inputs.demonstrations[0] if inputs.demonstrations else None
        folder = _claim(settings, stack, inputs.prompts, inputs.held_out, supervised)
        for remark in folder.checkpoints.set_aside_damaged():
            say(remark)
        if _is_finished(folder, settings):
            say(f"{folder.path} holds {folder.last_checkpoint} steps. Raise `steps` to go on.")
        deaths: Counter[int] = Counter()
        while not _is_finished(folder, settings):
            try:
                with explained(), ExitStack() as attempt:
                    _train(settings, inputs, folder, attempt)
            except ProcessLostError as error:
                deaths[folder.last_checkpoint] += 1
                if deaths[folder.last_checkpoint] > settings.restarts:
                    raise ProcessLostError(
                        f"{error}, and restarts={settings.restarts} are used up. It may be out of "
                        "memory. The same command resumes."
                    ) from None
                say(f"{error}; starting again")
            else:
                break


def sft(settings: Settings) -> None:
    refuse_disposable(settings.output)
    backend = prepare.check_model(settings, download=False)
    demonstrations = prepare.check_demonstrations(settings, backend)
    with explained(), ExitStack() as stack:
        folder = _claim(settings, stack, demonstrations[0] if demonstrations else None)
        if not folder.warm_start.exists():
            folder.sft.cut_from(0)
            _join_cluster(settings, stack)
            plan = make_plan(settings, has_gpus=has_gpus())
            plan = plan.without(plan.spots)
            with serving.admission(plan, settings):
                plan.check_fit(free_gpus())
                ended = launch(
                    Job(settings, plan.device, demonstrations, None), _run_name(settings)
                )
                # Its first step shows that the trainer holds its GPUs.
                while plan.gpus and not folder.sft.last() and not wait([ended], 1).done:
                    pass
            follow(ended, settings, warms_up=True)


def _train(settings: Settings, inputs: prepare.Inputs, folder: RunFolder, stack: ExitStack) -> None:
    is_private = _join_cluster(settings, stack)
    plan = make_plan(settings, has_gpus=has_gpus())
    wanted = serving.apps_for(settings, inputs, plan)
    borrowed, remark = serving.borrow(settings, wanted, stack)
    if borrowed or remark:
        say(remark or f"using {', '.join(borrowed.values())}")
    plan, run = plan.without(borrowed), _run_name(settings)
    private = {role: f"antiphon-{run}-{role}" for role in plan.spots}

    with serving.admission(plan, settings):
        plan.check_fit(free_gpus())
        if not is_private:
            # The janitor would do it too, but the next run may ask for these GPUs at once.
            stack.callback(apps.remove, private.values())
        start = _rewind(folder, inputs)
        data = inputs.prompts, inputs.held_out
        rollouts = _actor(stack, Rollouts, run, settings, *data, start.step, run)
        sync = _actor(stack, WeightSync, run, settings.refit, rollouts)
        if not is_private:
            say(f"in Ray's dashboard and metrics this is {run}")
            ray.remote(Janitor).options(
                name=f"{run}-Janitor", namespace="antiphon", lifetime="detached", num_cpus=0
            ).remote(rollouts, list(private.values()))
        demonstrations = None if folder.warm_start.exists() else inputs.demonstrations
        job = Job(settings, plan.device, demonstrations, Reinforcement(start, rollouts, sync))
        ended = launch(job, run)
        apps.start_serve()
        if is_private:
            stack.callback(apps.disconnect)
        seats = _seats(ended, sync, settings)
        _place(plan, seats, wanted, private, settings)

    names = {role: (borrowed | private)[role] for role in wanted}
    rewards = {role: name for role, name in names.items() if role.startswith("reward")}
    serving.wait_until_loaded(rewards, settings)
    replicas = {name: apps.handle_of(name) for role, name in names.items() if role not in rewards}
    ray.get(rollouts.connect.remote(replicas, list(map(apps.handle_of, rewards.values()))))
    ray.get(sync.connect.remote(replicas))
    follow(ended, settings, bool(demonstrations), lambda: ray.get(sync.notices.remote()))


def _claim(settings: Settings, stack: ExitStack, *datasets: Dataset | None) -> RunFolder:
    backend, folder = prepare.check_model(settings, download=True), RunFolder(settings.output)
    stack.enter_context(folder.claim(settings, prepare.fingerprints(settings, backend, *datasets)))
    backend.complete([data for data in datasets if data], settings)
    return folder


def _is_finished(folder: RunFolder, settings: Settings) -> bool:
    if folder.last_checkpoint != settings.steps or not settings.data.eval:
        return folder.last_checkpoint >= settings.steps
    return (folder.evaluations.last() or {}).get("step") == settings.steps


def _rewind(folder: RunFolder, inputs: prepare.Inputs) -> Version:
    if restored := folder.last_checkpoint:
        say(f"resuming from step {restored}")
    folder.rewind(restored)
    if not folder.warm_start.exists():
        folder.sft.cut_from(0)
    return Version(folder.ledger.begin_incarnation(restored, inputs.prompts.__getitem__), restored)


def _join_cluster(settings: Settings, stack: ExitStack) -> bool:
    is_private = stack.enter_context(cluster())
    model = Path(settings.model.path)
    prove_shared(settings.output, [model] if model.is_dir() else [])
    return is_private


def _run_name(settings: Settings) -> str:
    readable = "".join(c if c.isascii() and c.isalnum() else "-" for c in settings.output.name)
    return f"run-{readable[:32]}-{uuid.uuid4().hex[:6]}"


def _actor(stack: ExitStack, kind: type, run: str, *arguments: Any) -> Any:
    name = f"{run}-{kind.__name__}"
    actor: Any = ray.remote(kind).options(name=name, num_cpus=0).remote(*arguments)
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
    apps.deploy(
        {names[r]: (wanted[r], spot.actor_options(seats)) for r, spot in plan.spots.items()}
    )
    apps.wait_until_placed(list(names.values()), settings.refit.start_timeout)
