"""Turns what Ray and the operating system raise during a run into errors that users can act on."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from ray.exceptions import RayTaskError
from ray.train.v2._internal.exceptions import RayTrainError, WorkerHealthCheckTimeoutError

from deployments.client import DEATHS
from runtime.errors import AntiphonError, ProcessLostError, RunFolderError, SettingsError


@contextmanager
def explained(output: Path) -> Iterator[None]:
    """Anything that it does not recognise keeps its traceback."""
    try:
        yield
    except Exception as error:
        causes = list(_causes(error))
        for cause in causes:
            if isinstance(cause, AntiphonError) and not isinstance(cause, RayTaskError):
                raise cause from None
        if any(isinstance(cause, torch.OutOfMemoryError) for cause in causes):
            raise SettingsError(
                "an engine or a reward model ran out of GPU memory. Lower engine.cache_tokens, "
                "engine.max_batch or the reward's batch_size, or give it a GPU with engine.gpus "
                "or placement.reward_gpus."
            ) from None
        reasons = [c.strerror for c in causes if isinstance(c, OSError) and c.errno in _NO_ROOM]
        # Libraries may report a full disk in words of their own.
        if reasons or (output.is_dir() and shutil.disk_usage(output).free < _NEARLY_NONE):
            raise RunFolderError(
                f"cannot write to {output}: {[*reasons, 'No space left on device'][0]}. Make room, "
                "and the same command resumes."
            ) from None
        if any(isinstance(cause, (*DEATHS, WorkerHealthCheckTimeoutError)) for cause in causes):
            raise ProcessLostError("the trainer or one of the run's actors died") from None
        # The survivors may report a rank's death before Ray has noticed it.
        raised = [cause for cause in causes if not isinstance(cause, RayTrainError)]
        if raised and all(map(_is_from_a_collective, raised)):
            reason = " ".join(str(raised[0]).split())[:300]
            raise ProcessLostError(f"the trainer's ranks lost each other ({reason})") from None
        raise


def _is_from_a_collective(error: BaseException) -> bool:
    """gloo has no class of its own."""
    return isinstance(error, torch.distributed.DistError) or "gloo/transport" in str(error)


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
_NEARLY_NONE = 2**20
_WRAPPED = ("cause", "_base_exc", "health_check_failure", "controller_failure")
