"""Writes that a crash leaves either whole or absent."""

import os
import shutil
import uuid
from pathlib import Path

PARTIAL = ".partial"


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


def write_file(file: Path, content: bytes, *, replace: bool = True) -> None:
    """Without `replace`, the first writer wins and later ones get `FileExistsError`."""
    make_folder(file.parent)
    partial = file.with_name(f"{uuid.uuid4().hex}{PARTIAL}")
    try:
        partial.write_bytes(content)
        flush(partial)
        (os.replace if replace else os.link)(partial, file)
    finally:
        partial.unlink(missing_ok=True)
    flush(file.parent)


def begin_folder(folder: Path) -> Path:
    """Returns an empty folder to fill, which `commit_folder` then turns into `folder`."""
    partial = folder.with_name(folder.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    make_folder(partial)
    return partial


def commit_folder(partial: Path) -> None:
    for path in (*partial.rglob("*"), partial):
        flush(path)
    partial.rename(partial.with_name(partial.name.removesuffix(PARTIAL)))
    flush(partial.parent)


def remove_folder(folder: Path) -> None:
    """Renames it first, so that half of it is never taken for the whole."""
    shutil.rmtree(folder.rename(folder.with_name(f"{uuid.uuid4().hex}{PARTIAL}")))
