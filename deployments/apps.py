"""Starts, finds and removes Serve apps.

Each replica is an app of its own. So it can be pinned to its GPU, and a refit addresses it by
name, where a broadcast would skip a dead one silently.
"""

import logging
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client, _set_global_client
from ray.serve.handle import DeploymentHandle

from runtime.errors import SettingsError

Handle = DeploymentHandle[Any]
_OUT_OF_REACH = 1_000_000

logging.getLogger("ray.serve").addFilter(lambda record: record.levelno >= logging.ERROR)


@dataclass(frozen=True)
class App:
    kind: type
    arguments: tuple[Any, ...]
    identity: str
    """Its deployment's name. Apps with the same one can stand in for each other."""
    patience: float = 300
    """Seconds that it may hold the interpreter, as compiling does. Three such end it."""


def start_serve() -> None:
    """Serve's HTTP proxy is not needed. A Serve that is already running is left as it is."""
    if _get_global_client(raise_if_no_controller_running=False) is None:
        serve.start(proxy_location="Disabled")


def disconnect() -> None:
    """Call before a private cluster ends: Serve would take the next one for the same."""
    if client := _get_global_client(raise_if_no_controller_running=False):
        client.shutdown_cached_handles()
    _set_global_client(None)


def deploy(apps: Mapping[str, tuple[App, dict[str, Any]]]) -> None:
    """Takes each app with its actor options. The replicas start side by side."""
    targets = [
        serve.RunTarget(_bind(app, options), name=name, route_prefix=None)
        for name, (app, options) in apps.items()
    ]
    if targets:
        serve.run_many(targets, wait_for_applications_running=False)


def wait_until_placed(names: Collection[str], seconds: float) -> None:
    """Returns when the replicas hold their resources. Their models load after that."""
    deadline = time.monotonic() + seconds
    while True:
        states = serve.status().applications
        waiting = [name for name in names if states[name].status != "RUNNING"]
        if not waiting:
            return
        for name in waiting:
            if states[name].status == "DEPLOY_FAILED" or time.monotonic() > deadline:
                reasons = (deployment.message for deployment in states[name].deployments.values())
                raise SettingsError(f"{name} did not start: {' '.join(reasons)}")
        time.sleep(0.2)


def handle_of(name: str) -> Handle:
    return serve.get_app_handle(name)


def running(prefix: str) -> dict[str, dict[str, Any]]:
    """Describes the apps whose names start with `prefix`."""
    client = _get_global_client(raise_if_no_controller_running=False)
    return {
        name: {
            "status": app["status"],
            "identity": identity,
            "replicas": [
                {key: replica[key] for key in ("replica_id", "state", "node_ip", "pid")}
                for replica in deployment["replicas"]
            ],
        }
        for name, app in (client.get_serve_details()["applications"] if client else {}).items()
        if name.startswith(prefix)
        for identity, deployment in app["deployments"].items()
    }


def remove(names: Collection[str]) -> None:
    """Returns when they are gone."""
    if client := _get_global_client(raise_if_no_controller_running=False):
        client.delete_apps(list(names))


def _bind(app: App, actor_options: dict[str, Any]) -> serve.Application:
    bound: serve.Application = serve.deployment(
        app.kind,
        name=app.identity,
        ray_actor_options=actor_options,
        max_ongoing_requests=_OUT_OF_REACH,
        health_check_period_s=2,
        health_check_timeout_s=app.patience,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=2,
        logging_config={"enable_access_log": False},
    ).bind(*app.arguments)
    return bound
