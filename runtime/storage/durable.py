"""Writes that a crash leaves either whole or absent, and that a replaced writer cannot make."""

import os
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from runtime.errors import RunFolderError

PARTIAL = ".partial"
_DESK, _DRAFTS = ".writer-", ".drafts"


def _new_name(prefix: str = "") -> str:
    return f"{prefix}{uuid.uuid4().hex}{PARTIAL}"


def flush(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def make_folder(folder: Path) -> None:
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        flush(folder.parent)


def create_file(folder: Path, names: Sequence[str], content: bytes) -> None:
    """Each name is a link to the one new file."""
    make_folder(folder)
    if names:
        with open(first := folder / names[0], "xb") as new:
            new.write(content)
            for name in names[1:]:
                os.link(first, folder / name)
            new.flush()
            os.fsync(new.fileno())
    flush(folder)


def remove_folder(folder: Path) -> None:
    """Renames it first, so that half of it is never taken for the whole."""
    shutil.rmtree(folder.rename(folder.with_name(_new_name())))


@dataclass(frozen=True)
class Desk:
    """A writer's own folder. What it writes is made here, and then moved into place.

    This is the fence: a successor takes the desk away, and the move then fails, however long the
    old writer had stalled and wherever it had got to.
    """

    root: Path
    names: tuple[str, ...] = ()
    """The desks that it stands in, and then its own."""

    @property
    def path(self) -> Path:
        return self.root.joinpath(*self.names)

    def hand_over(self) -> "Desk":
        """Returns a new desk inside this one, and ends the desks that it returned before."""
        desk = Desk(self.root, (*self.names, _new_name(_DESK)))
        with self._fenced():
            for earlier in self.path.glob(f"{_DESK}*"):
                Desk(self.root, (*self.names, earlier.name)).clear_away()
            desk.path.mkdir()
        return desk

    def clear_away(self) -> None:
        with suppress(FileNotFoundError):
            ended = self.path.rename(self.path.with_name(_new_name(_DESK)))
            for folder in (ended, self.root / _DRAFTS):
                shutil.rmtree(folder, ignore_errors=True)

    def check(self) -> None:
        if not self.path.is_dir():
            raise RunFolderError("another run has taken over this run's folder, or it was deleted")

    def write_file(self, file: Path, content: bytes, *, replace: bool = True) -> None:
        """Without `replace`, the first writer wins and later ones get `FileExistsError`."""
        partial = self.path / _new_name()
        try:
            with self._fenced():
                partial.write_bytes(content)
                flush(partial)
                make_folder(file.parent)
                (os.replace if replace else os.link)(partial, file)
        finally:
            partial.unlink(missing_ok=True)
        flush(file.parent)

    def begin_folder(self) -> Path:
        """Returns an empty folder to fill, and then to pass to `commit_folder`.

        It lies outside the desk, which a library that makes a file's parents would bring back.
        """
        self.check()
        make_folder(draft := self.root / _DRAFTS / _new_name())
        return draft

    def commit_folder(self, draft: Path, folder: Path) -> None:
        with self._fenced():
            for path in (*draft.rglob("*"), draft):
                flush(path)
            make_folder(folder.parent)
            draft.rename(self.path / draft.name).rename(folder)
        flush(folder.parent)

    @contextmanager
    def _fenced(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            self.check()
            raise
