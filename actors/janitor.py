"""Removes a run's private Serve apps, which would otherwise outlive a driver that is killed."""

import threading
import time
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, ActorUnavailableError

from deployments import apps


class Janitor:
    """Detached from the driver. It watches an actor that dies with the driver, then ends itself."""

    def __init__(self, watched: Any, names: list[str]) -> None:
        own = ray.get_runtime_context().current_actor
        threading.Thread(target=self._watch, args=(watched, names, own), daemon=True).start()

    @staticmethod
    def _watch(watched: Any, names: list[str], own: Any) -> None:
        with suppress(ActorDiedError):
            while True:
                with suppress(ActorUnavailableError):
                    ray.get(watched.__ray_ready__.remote())
                time.sleep(1)
        try:
            apps.remove(names)
        finally:
            ray.kill(own)
