"""Lets one driver hold a run folder, for as long as it shows signs of life."""

import fcntl
import os
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from runtime.errors import RunFolderError

STALLED_SECONDS = 60
_BEAT_SECONDS = 5


@contextmanager
def lease(file: Path) -> Iterator[None]:
    """A killed holder's lock ends with it. A stalled one keeps its lock, on a file that is gone."""
    lock = _lock(file)
    if lock is None and _silence(file) > STALLED_SECONDS:
        file.unlink(missing_ok=True)
        lock = _lock(file)
    if lock is None:
        raise RunFolderError(
            f"another run is writing to {file.parent}. If it has stalled, this command can take "
            f"over after {STALLED_SECONDS} s."
        )
    ended = threading.Event()
    heart = threading.Thread(target=_beat, args=(lock, ended), name="lease", daemon=True)
    with lock:
        os.utime(lock.fileno())
        heart.start()
        try:
            yield
        finally:
            ended.set()
            heart.join()


def _lock(file: Path) -> TextIO | None:
    lock = file.open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        return None
    return lock


def _beat(lock: TextIO, ended: threading.Event) -> None:
    while not ended.wait(_BEAT_SECONDS):
        with suppress(OSError):
            os.utime(lock.fileno())


def _silence(file: Path) -> float:
    """By the file system's clock, which on shared storage is not this machine's."""
    with tempfile.TemporaryFile(dir=file.parent) as now:
        return os.fstat(now.fileno()).st_mtime - file.stat().st_mtime
