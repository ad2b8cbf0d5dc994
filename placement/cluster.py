"""Joins a Ray cluster, or starts a private one that stays on loopback and phones nowhere.

Import this before Ray: Ray reads part of its configuration when it is imported.
"""

import logging
import os
import secrets
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from runtime.errors import SettingsError

_JOINS = bool(os.environ.get("RAY_ADDRESS")) or "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ
_RAY_CAME_FIRST = "ray" in sys.modules

os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# Ray forks only to start a program, and gRPC would restart its threads in each such child.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
# A thread that calls Ray after its cluster has ended would start one with Ray's own defaults.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"
if not _JOINS and not _RAY_CAME_FIRST:
    # Despite its name, this is what makes the node's address 127.0.0.1 on Linux.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    # With two homes (below) and no variable, workers would look for the token in the wrong one.
    os.environ["RAY_AUTH_MODE"] = "token"
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)

import ray  # noqa: E402
from ray.exceptions import AuthenticationError  # noqa: E402

_QUIET: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
# Train's workers reserve a CPU each. They share the real cores, so this only has to be enough.
_LOGICAL_CPUS = 64
_SYSTEM = {
    "prestart_worker_first_driver": False,
    "enable_worker_prestart": False,
    # Only the dashboard, which is off, would read the history that Ray keeps of every call.
    "task_events_report_interval_ms": 0,
    # Nothing brings a private cluster back, so there is no use in waiting a minute for it.
    "gcs_rpc_server_reconnect_timeout_s": 10,
}
# On two cores, each wake-up of Ray's bookkeeping stalls both threads of a matrix product.
_NO_METRICS = {
    "enable_metrics_collection": False,
    "event_stats": False,
    "io_context_event_loop_lag_collection_interval_ms": -1,
}
_FEWER_WAKE_UPS = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",
}


@contextmanager
def cluster() -> Iterator[bool]:
    """Yields whether the cluster ends with this block. One that is already connected is used."""
    if ray.is_initialized():
        yield False
    elif _JOINS:
        try:
            _init()
        except (ConnectionError, AuthenticationError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise SettingsError(f"cannot join the cluster at RAY_ADDRESS: {reason}") from None
        try:
            yield False
        finally:
            ray.shutdown()
    else:
        with private_cluster():
            yield True


def _init(**options: Any) -> Any:
    """Ray would answer SIGTERM with a crash dump, where the caller may have a cleaner way out."""
    handler = signal.getsignal(signal.SIGTERM)
    context = ray.init(**_QUIET | options)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
    return context


@contextmanager
def joined_cluster() -> Iterator[None]:
    """For what would be pointless on a cluster that ends with the command."""
    if not is_joining():
        raise SettingsError(
            "serving apps need a cluster that outlives this command. Set RAY_ADDRESS, or submit "
            "the command with `ray job submit`."
        )
    with cluster():
        yield


def is_joining() -> bool:
    return _JOINS or ray.is_initialized()


def own_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def has_gpus() -> bool:
    return bool(ray.cluster_resources().get("GPU"))


def free_gpus() -> dict[str, float]:
    """Returns each live node's, by its id."""
    available = ray._private.state.available_resources_per_node()
    nodes = (node["NodeID"] for node in ray.nodes() if node["Alive"])
    return {node: available.get(node, {}).get("GPU", 0) for node in nodes}


def all_gpus() -> dict[str, float]:
    """Returns each node's, taken or not, without starting a cluster."""
    if not is_joining():
        import torch

        return {"this machine": torch.cuda.device_count()}
    with cluster():
        return {n["NodeID"]: n["Resources"].get("GPU", 0) for n in ray.nodes() if n["Alive"]}


@contextmanager
def private_cluster(*, include_dashboard: bool = False, **options: Any) -> Iterator[Any]:
    """Yields Ray's context. `options` go to `ray.init`. Only a dashboard has use for monitors."""
    if _RAY_CAME_FIRST:
        raise SettingsError(
            "Ray was imported before Antiphon, so a private cluster could not be kept on loopback. "
            "Import antiphon first, or start a cluster yourself and set RAY_ADDRESS."
        )
    workers = {
        "HOME": str(Path.home()),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        # Engine, rewards and trainer share the cores, so an idle thread must soon give its up.
        "GOMP_SPINCOUNT": "10000",
        # Large CPU tensors are made and freed all the time; huge pages make that cheaper.
        "THP_MEM_ALLOC_ENABLE": "1",
    }
    strangers = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory(prefix="antiphon-") as home:
        # Without this file, Ray asks cloud metadata services where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            os.environ["HOME"] = home
            try:
                context = _init(
                    address="local",
                    runtime_env={"env_vars": workers | _FEWER_WAKE_UPS},
                    include_dashboard=include_dashboard,
                    _system_config=_SYSTEM | ({} if include_dashboard else _NO_METRICS),
                    **{"num_cpus": _LOGICAL_CPUS, **options},
                )
            finally:
                os.environ["HOME"] = workers["HOME"]
            if not include_dashboard:
                node: Any = ray._private.worker.global_worker.node
                node.kill_log_monitor(check_alive=False)
                node.kill_monitor(check_alive=False)
            yield context
        finally:
            ours = set(psutil.Process().children(recursive=True)) - strangers
            try:
                ray.shutdown()
            finally:
                _end(ours)


def _end(processes: set[psutil.Process]) -> None:
    """A worker that is busy in native code, or its child, may outlast Ray's own shutdown."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=5)
