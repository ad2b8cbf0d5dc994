"""Wires one start of a run: the actors, the Ray Train job and the Serve apps."""

import uuid
from collections.abc import Collection
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from placement.cluster import free_gpus, has_gpus, own_node  # isort: skip (configures Ray first)

import ray
from ray.exceptions import RayActorError

from actors.janitor import Janitor
from actors.rollouts import Rollouts
from actors.trainer.job import Job, Reinforcement
from actors.trainer.launch import launch
from actors.weight_sync import WeightSync
from antiphon import prepare, serving
from antiphon.progress import follow, say
from deployments import apps
from placement.plan import Plan, make_plan
from runtime.config.run import Settings
from runtime.errors import SettingsError, Terminated
from runtime.imports import freeze_libraries
from runtime.paths import exists
from runtime.storage.run_folder import RunFolder
from runtime.trackers import trackers
from runtime.trajectory import Version


class Start:
    """All that it makes ends with `stack`."""

    def __init__(
        self, settings: Settings, inputs: prepare.Inputs, folder: RunFolder, stack: ExitStack
    ) -> None:
        self._settings, self._inputs, self._folder, self._stack = settings, inputs, folder, stack
        self._name = run_name(settings)
        self._demonstrations = None if exists(folder.warm_start) else inputs.demonstrations

    def train(self, *, is_private: bool) -> None:
        """`is_private` says that the cluster ends with the run."""
        settings = self._settings
        plan = make_plan(settings, has_gpus=has_gpus())
        wanted = serving.apps_for(settings, self._inputs, plan)
        borrowed, remark = serving.borrow(settings, wanted, self._stack)
        if borrowed or remark:
            say(remark or f"using {', '.join(borrowed.values())}")
        plan = plan.without(borrowed)
        own = {role: f"antiphon-{self._name}-{role}" for role in plan.spots}
        with serving.admission(plan, settings):
            plan.check_fit(free_gpus())
            self._stack.push(partial(_remove_apps, own.values(), is_private))
            self._launch(plan)
            if not is_private:
                self._leave_janitor(own.values())
            self._place(plan, wanted, own)
        self._connect({role: (borrowed | own)[role] for role in wanted})
        self._follow()

    def _launch(self, plan: Plan) -> None:
        settings, folder, inputs = self._settings, self._folder, self._inputs
        version = self._rewind()
        self._track = self._stack.enter_context(trackers(settings, folder))
        data = inputs.prompts, inputs.held_out
        self._rollouts = self._actor(Rollouts, settings, folder, *data, version.step, self._name)
        self._sync = self._actor(WeightSync, settings.refit, self._rollouts)
        reinforcement = Reinforcement(version, self._rollouts, self._sync)
        job = Job(settings, folder, plan.device, self._demonstrations, reinforcement)
        self._ended = launch(job, self._name)

    def _rewind(self) -> Version:
        folder = self._folder
        if restored := folder.last_checkpoint:
            say(f"resuming from step {restored}")
        folder.rewind(restored)
        for file in folder.shortened_logs(restored):
            say(f"{file} is truncated or corrupt, so it will lack some steps before {restored}")
        if not exists(folder.warm_start):
            folder.sft.cut_from(0)
        return Version(folder.ledger.begin_incarnation(restored), restored)

    def _actor(self, kind: type, *arguments: Any) -> Any:
        name = f"{self._name}-{kind.__name__}"
        # However many calls of agents wait there, the trainer's must get in.
        options: Any = ray.remote(kind).options(name=name, num_cpus=0, max_concurrency=1_000_000)
        self._stack.callback(ray.kill, actor := options.remote(*arguments))
        actor.__ray_call__.remote(lambda _: freeze_libraries())
        return actor

    def _leave_janitor(self, names: Collection[str]) -> None:
        say(f"in Ray's dashboard and metrics this is {self._name}")
        ray.remote(Janitor).options(
            name=f"{self._name}-Janitor", namespace="antiphon", lifetime="detached", num_cpus=0
        ).remote(self._rollouts, list(names))

    def _place(self, plan: Plan, wanted: dict[str, apps.App], names: dict[str, str]) -> None:
        """Where the trainer lands decides what is left for the replicas."""
        timeout = self._settings.refit.start_timeout
        apps.start_serve()
        seated: Future[Any] = self._sync.seats.remote().future()
        if not wait([self._ended, seated], timeout, FIRST_COMPLETED).done:
            raise SettingsError("Ray Train's workers did not start in refit.start_timeout seconds")
        if self._ended.done():
            self._ended.result()
        plan.check_fit(free_gpus(), seats := seated.result())
        options = {role: spot.actor_options(seats, own_node()) for role, spot in plan.spots.items()}
        apps.deploy({names[role]: (wanted[role], options[role]) for role in options})
        apps.wait_until_placed(list(names.values()), timeout)

    def _connect(self, names: dict[str, str]) -> None:
        policies = {role: name for role, name in names.items() if role.startswith("policy")}
        others = {role: name for role, name in names.items() if role not in policies}
        serving.wait_until_loaded(others, self._settings)
        handles = {role: apps.handle_of(name) for role, name in names.items()}
        ray.get(self._rollouts.connect.remote(handles, self._rollouts))
        ray.get(self._sync.connect.remote({name: handles[r] for r, name in policies.items()}))

    def _follow(self) -> None:
        def look() -> list[str]:
            self._track()
            return list(ray.get(self._sync.notices.remote()))

        try:
            follow(self._ended, self._settings, self._folder, bool(self._demonstrations), look)
        except Terminated:
            if self._folder.metrics.last():
                say("writing a checkpoint; a second signal stops at once")
                self._rollouts.stop.remote()
                wait([self._ended], self._settings.checkpoint.grace)
            raise


def run_name(settings: Settings) -> str:
    readable = "".join(c if c.isascii() and c.isalnum() else "-" for c in settings.output.name)
    return f"run-{readable[:32]}-{uuid.uuid4().hex[:6]}"


def _remove_apps(names: Collection[str], is_private: bool, _: Any, error: Any, __: Any) -> None:
    """Unless the cluster is about to end. The next start, or run, may want these GPUs at once."""
    if not is_private or isinstance(error, Exception):
        with suppress(RayActorError):
            apps.remove(names)
