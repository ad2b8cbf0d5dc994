"""Calls a replica, and gives its errors back as they were raised."""

import asyncio
from types import SimpleNamespace
from typing import Any

import ray
from ray.exceptions import (
    NodeDiedError,
    OutOfMemoryError,
    RayActorError,
    RayTaskError,
    WorkerCrashedError,
)
from ray.serve.exceptions import DeploymentUnavailableError

from runtime.errors import AntiphonError, ReplicaLostError

# Ray reports a process that its own memory monitor killed as out of memory, not as dead.
DEATHS = RayActorError, WorkerCrashedError, OutOfMemoryError, NodeDiedError


class Local:
    """A handle to an object in this process."""

    def __init__(self, target: Any) -> None:
        self.target = target

    def __getattr__(self, method: str) -> SimpleNamespace:
        def remote(*arguments: Any) -> Any:
            return asyncio.ensure_future(getattr(self.target, method)(*arguments))

        return SimpleNamespace(remote=remote)


async def call(replica: Any, method: str, *arguments: Any) -> Any:
    """Takes a Serve handle, an actor or a `Local`. Cancelling this also cancels the work there."""
    response = getattr(replica, method).remote(*arguments)
    try:
        return await response
    except asyncio.CancelledError:
        ray.cancel(response) if isinstance(response, ray.ObjectRef) else response.cancel()
        raise
    except RayTaskError as error:
        raise unwrap(error) from None
    except (*DEATHS, DeploymentUnavailableError) as error:
        raise ReplicaLostError(f"it died ({type(error).__name__})") from None


def unwrap(error: BaseException) -> BaseException:
    """Returns the `AntiphonError` inside Ray's wrappers, or else the error as it is."""
    cause = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    return cause if isinstance(cause, AntiphonError) else error
