"""Starts a run's Serve apps where the plan puts them.

Each replica is an app of its own. So it can be pinned to its GPU, and a refit addresses it by
name, where a broadcast would skip a dead one silently.
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.serve.handle import DeploymentHandle

from placement.plan import Seat

Handle = DeploymentHandle[Any]
_OUT_OF_REACH = 1_000_000


@dataclass(frozen=True)
class App:
    kind: type
    arguments: tuple[Any, ...]
    seat: Seat | None = None
    """The trainer rank whose node and device it shares."""


def start_serve() -> None:
    logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)
    serve.start(proxy_location="Disabled")


def deploy(apps: Mapping[str, App]) -> dict[str, Handle]:
    """Returns at once; the replicas start side by side, and calls wait for them."""
    targets = [
        serve.RunTarget(_bind(app), name=name, route_prefix=None) for name, app in apps.items()
    ]
    handles = serve.run_many(targets, wait_for_applications_running=False)
    return dict(zip(apps, handles, strict=True))


def remove(names: list[str]) -> None:
    for name in names:
        serve.delete(name, _blocking=False)


def _bind(app: App) -> serve.Application:
    bound: serve.Application = serve.deployment(
        app.kind,
        ray_actor_options={"num_cpus": 0, **(app.seat.actor_options() if app.seat else {})},
        max_ongoing_requests=_OUT_OF_REACH,
        health_check_period_s=2,
        # Imports and compilation hold the interpreter for long. A death is noticed at once anyway.
        health_check_timeout_s=300,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=2,
        logging_config={"enable_access_log": False},
    ).bind(*app.arguments)
    return bound
