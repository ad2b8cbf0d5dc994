"""Calls a replica, and gives its errors back as they were raised."""

import asyncio
import copyreg
import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray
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


class Plain:
    """Arrives as its value. Ray's own pickler is several times slower over many small objects."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        pickler = pickle.Pickler(pickled := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
        pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: _reduce_array}
        pickler.dump(self._value)
        return pickle.loads, (pickled.getvalue(),)


def _reduce_array(array: NDArray[Any]) -> str | tuple[Any, ...]:
    """NumPy's own way takes twice as long, and each sample has four arrays."""
    if array.dtype.kind in "biuf" and array.flags.c_contiguous:
        return np.ndarray, (array.shape, array.dtype, pickle.PickleBuffer(array))
    return array.__reduce_ex__(pickle.HIGHEST_PROTOCOL)


async def call(replica: Any, method: str, *arguments: Any) -> Any:
    """Takes a Serve handle, an actor or a `Local`. Cancelling this also cancels the work there."""
    response = getattr(replica, method).remote(*arguments)
    with as_raised(response):
        return await response


@contextmanager
def as_raised(response: Any) -> Iterator[None]:
    """For a wait on `response`."""
    try:
        yield
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and not task.cancelling():
            # Serve reports the replica's cancellation as ours, which would end a task in silence.
            raise ReplicaLostError("it cancelled the call") from None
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
