"""The training loop. Every rank runs it in step; on-policy and async differ only in Rollouts."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager

import ray.train

from actors.rollouts import Wave
from actors.trainer.job import Reinforcement
from actors.trainer.refit import Refit
from actors.trainer.world import World
from runtime.config.run import Settings
from runtime.storage.durable import begin_folder
from runtime.storage.run_folder import RunFolder
from runtime.training.base import Learner
from runtime.training.grpo import GrpoStep
from runtime.trajectory import Group, Version

# Ray Train takes one report every two seconds, and blocks a worker that sends more.
_REPORT_SECONDS = 5


class Loop:
    def __init__(
        self, world: World, trainer: Learner, settings: Settings, job: Reinforcement
    ) -> None:
        self._world, self._trainer, self._settings = world, trainer, settings
        self._start, self._rollouts = job.start, job.rollouts
        self._refit = Refit(world, trainer, job.weight_sync, settings.refit)
        self._folder = RunFolder(settings.output)
        self._clock = _Clock()
        self._unreported = 0.0

    def run(self) -> None:
        with closing(self._refit):
            self._run()

    def _run(self) -> None:
        settings, clock = self._settings, self._clock
        self._publish(self._start.step)
        clock.lap()
        for step in range(self._start.step, settings.steps):
            grpo = GrpoStep(
                self._trainer,
                settings.objective,
                settings.rollout.temperature,
                settings.train.updates,
            )
            for groups in self._waves(step):
                with clock.timing("train"):
                    grpo.learn(groups)
            with clock.timing("train"):
                metrics = grpo.finish()
            self._publish(step + 1)
            self._record(step, metrics | clock.lap())
            if (step + 1) % settings.checkpoint.every == 0 or step + 1 == settings.steps:
                self._checkpoint(step + 1)
        for _ in self._waves(settings.steps):  # Waits for the last evaluation.
            pass

    def _waves(self, step: int) -> Iterator[list[Group]]:
        """Train workers accept no calls, so a restarted replica's refit is served from here."""
        wave = Wave([])
        while not wave.is_last:
            with self._clock.timing("wait"):
                wave = self._world.ask(self._rollouts.wave, step)
            if wave.wants_refit:
                self._publish(step)
            if wave.groups:
                yield wave.groups

    def _publish(self, step: int) -> None:
        with self._clock.timing("refit"):
            self._refit.publish(Version(self._start.incarnation, step))

    def _record(self, step: int, metrics: dict[str, float]) -> None:
        line = self._world.ask(self._rollouts.record, step, metrics)
        self._unreported += line["seconds"]
        if self._unreported >= _REPORT_SECONDS:
            self._unreported = 0
            ray.train.report(line)

    def _checkpoint(self, step: int) -> None:
        folder, keep = self._folder, self._settings.checkpoint.keep
        with self._clock.timing("checkpoint"):
            partial = self._world.lead(lambda: begin_folder(folder.checkpoint(step)))
            self._trainer.save(partial)
            self._world.lead(lambda: folder.commit_checkpoint(partial, step, keep))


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
