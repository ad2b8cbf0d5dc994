"""Calls a replica, and gives its errors back as they were raised."""

import asyncio
from typing import Any

from ray.exceptions import RayActorError, RayTaskError
from ray.serve.exceptions import DeploymentUnavailableError

from deployments.apps import Handle
from runtime.errors import AntiphonError, ReplicaLostError


async def call(replica: Handle, method: str, *arguments: Any) -> Any:
    """Cancelling this also cancels the work in the replica."""
    response = getattr(replica, method).remote(*arguments)
    try:
        return await response
    except asyncio.CancelledError:
        response.cancel()
        raise
    except RayTaskError as error:
        raise unwrap(error) from None
    except (RayActorError, DeploymentUnavailableError) as error:
        raise ReplicaLostError(f"it died ({type(error).__name__})") from None


def unwrap(error: BaseException) -> BaseException:
    """Returns the `AntiphonError` inside Ray's wrappers, or else the error as it is."""
    cause = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    return cause if isinstance(cause, AntiphonError) else error
