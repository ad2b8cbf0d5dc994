"""Turns what Ray and the operating system raise during a run into errors that users can act on."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from ray.exceptions import RayActorError, RayTaskError, WorkerCrashedError

from runtime.errors import AntiphonError, ProcessLostError, RunFolderError


@contextmanager
def explained() -> Iterator[None]:
    """Anything that it does not recognise keeps its traceback."""
    try:
        yield
    except Exception as error:
        causes = list(_causes(error))
        for cause in causes:
            if isinstance(cause, AntiphonError) and not isinstance(cause, RayTaskError):
                raise cause from None
        for cause in causes:
            if isinstance(cause, OSError) and cause.errno in _NO_ROOM:
                raise RunFolderError(
                    f"cannot write to the run folder: {cause.strerror}. Make room, and the same "
                    "command resumes."
                ) from None
            if isinstance(cause, RayActorError | WorkerCrashedError):
                raise ProcessLostError("the trainer or one of the run's actors died") from None
        raise


def _causes(error: object) -> Iterator[BaseException]:
    """Walks through the wrappers of Ray's tasks, Ray Train's workers and torch's checkpoints."""
    if isinstance(error, BaseException):
        yield error
        inner = [getattr(error, name, None) for name in _WRAPPED]
        inner += getattr(error, "worker_failures", {}).values()
        inner += [failure for failure, _ in getattr(error, "failures", {}).values()]
        for cause in inner:
            yield from _causes(cause)


_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_WRAPPED = ("cause", "_base_exc", "health_check_failure", "controller_failure")
