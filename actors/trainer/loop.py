"""The training loop. Every rank runs it in step; on-policy and async differ only in Rollouts."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import ray.train

from actors.rollouts import Wave
from actors.trainer.job import Reinforcement
from actors.trainer.refit import Refit
from actors.trainer.world import World
from runtime.config.run import Settings
from runtime.devices import grow_in_place
from runtime.storage.run_folder import RunFolder
from runtime.training.base import Learner
from runtime.training.grpo import GrpoStep
from runtime.trajectory import Group, Version

# Ray Train takes one report every two seconds, and blocks a worker that sends more.
_REPORT_SECONDS = 5


class _Stopped(Exception):
    """The run was asked to stop, and its checkpoint is written."""


class Loop:
    def __init__(
        self,
        world: World,
        trainer: Learner,
        settings: Settings,
        folder: RunFolder,
        job: Reinforcement,
    ) -> None:
        self._world, self._trainer, self._settings = world, trainer, settings
        self._start, self._rollouts, self._sync = job.start, job.rollouts, job.weight_sync
        self._refit = Refit(world, trainer, job.weight_sync, settings.refit)
        if world.device.type == "cuda":
            grow_in_place()  # Only now, since the refit's buffer is shared.
        self._folder = folder
        self._saved_step, self._saved_at = job.start.step, time.monotonic()
        self._clock = _Clock()
        self._unreported = 0.0

    def run(self) -> None:
        with closing(self._refit), suppress(_Stopped):
            self._run()

    def _run(self) -> None:
        settings, clock = self._settings, self._clock
        self._give_way()
        self._publish(self._start.step)
        clock.lap()
        for step in range(self._start.step, settings.steps):
            grpo = GrpoStep(
                self._trainer,
                settings.objective,
                settings.rollout.temperature,
                settings.train.updates,
            )
            for earlier, groups in enumerate(self._waves(step)):
                if not earlier:
                    self._take_turn()
                with clock.timing("train"):
                    grpo.learn(groups)
            with clock.timing("train"):
                metrics = grpo.finish()
            self._give_way()
            self._publish(step + 1)
            self._record(step, metrics | clock.lap())
            if self._is_checkpoint_due(step + 1):
                self._checkpoint(step + 1)
        for _ in self._waves(settings.steps):  # Waits for the last evaluation.
            pass

    def _waves(self, step: int) -> Iterator[list[Group]]:
        """Train workers accept no calls, so whatever is wanted of them is served from here."""
        wave = Wave([])
        while not wave.is_last:
            with self._clock.timing("wait"):
                wave = self._world.ask(self._rollouts.wave, step)
            if wave.wants_checkpoint:
                self._checkpoint(step)
            if wave.wants_stop:
                raise _Stopped
            if wave.wants_refit:
                self._publish(step)
            if wave.groups:
                yield wave.groups

    def _take_turn(self) -> None:
        """No wave then comes before the whole step is sealed, so the engines have no work."""
        if self._settings.placement.take_turns:
            with self._clock.timing("turn"):
                self._world.ask(self._sync.vacate)
                self._trainer.arrive()

    def _give_way(self) -> None:
        if self._settings.placement.take_turns:
            with self._clock.timing("turn"):
                self._trainer.leave()

    def _publish(self, step: int) -> None:
        with self._clock.timing("refit"):
            self._refit.publish(Version(self._start.incarnation, step))

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        line = self._world.ask(self._rollouts.record, step, metrics)
        self._unreported += line["seconds"]
        if self._unreported >= _REPORT_SECONDS:
            self._unreported = 0
            ray.train.report(line)

    def _is_checkpoint_due(self, step: int) -> bool:
        every, seconds = self._settings.checkpoint.every, 60 * self._settings.checkpoint.minutes
        is_late = self._world.lead(lambda: time.monotonic() - self._saved_at > seconds)
        return is_late or step % every == 0 or step == self._settings.steps

    def _checkpoint(self, step: int) -> None:
        """The gradient that has been added up so far is left as it is, and is no part of it."""
        folder, keep = self._folder, self._settings.checkpoint.keep
        if step == self._saved_step:
            return
        with self._clock.timing("checkpoint"):
            draft = self._world.lead(folder.desk.begin_folder)
            self._trainer.save(draft)
            self._world.lead(lambda: folder.commit_checkpoint(draft, step, keep))
        self._saved_step, self._saved_at = step, time.monotonic()


class _Clock:
    def __init__(self) -> None:
        self._began = time.monotonic()
        self._spent: dict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, part: str) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._spent[f"{part}_seconds"] += time.monotonic() - began

    def lap(self) -> dict[str, float]:
        """Returns where the time since the last lap went."""
        began, self._began = self._began, time.monotonic()
        spent, self._spent = self._spent, defaultdict(float)
        return {"seconds": self._began - began, **spent}
