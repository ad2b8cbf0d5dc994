"""Lets a run start again after its trainer or an actor died, within a budget."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from antiphon.progress import say
from placement.cluster import free_gpus
from runtime.config.run import Settings
from runtime.data import order
from runtime.errors import ProcessLostError
from runtime.storage.run_folder import RunFolder

_RELEASE_SECONDS = 60


class Restarts:
    def __init__(self, settings: Settings, folder: RunFolder, rows: int) -> None:
        self._settings, self._folder, self._rows = settings, folder, rows
        self._checkpoint = folder.last_checkpoint
        self._deaths: list[int] = []
        """The step at which each came, since that checkpoint."""

    @property
    def has_had_one(self) -> bool:
        return bool(self._deaths)

    @contextmanager
    def after_a_death(self) -> Iterator[None]:
        """Ends without an error, once the dead start's GPUs are free, if the run may go on."""
        free = sum(free_gpus().values())
        try:
            yield
        except ProcessLostError as error:
            if self._checkpoint != (checkpoint := self._folder.last_checkpoint):
                self._checkpoint, self._deaths = checkpoint, []
            self._deaths.append(self._folder.metrics.steps_done)
            if len(self._deaths) > self._settings.restarts:
                raise ProcessLostError(f"{error}, and {self._verdict()}") from None
            say(f"{error}; starting again")
            deadline = time.monotonic() + _RELEASE_SECONDS
            while sum(free_gpus().values()) < free and time.monotonic() < deadline:
                time.sleep(0.5)

    def _verdict(self) -> str:
        settings, step = self._settings, self._deaths[-1]
        verdict = (
            f"restarts={settings.restarts} are used up. It may be out of memory. The same command "
            "resumes."
        )
        if self._deaths.count(step) < 2:
            return verdict
        positions = range(step * settings.rollout.prompts, (step + 1) * settings.rollout.prompts)
        rows = order.possible_rows(
            settings.seed, self._rows, positions, settings.data.skip, settings.rollout.replace_flat
        )
        return (
            f"{verdict} It kept dying at step {step}. If a prompt is to blame, "
            f"data.skip={sorted(rows.union(settings.data.skip))} sets that step's aside."
        )
