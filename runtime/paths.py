"""Tells a file that is absent from one that cannot be reached."""

from pathlib import Path


def exists(path: Path) -> bool:
    """`Path.exists` says no on any error, so a failing disk would pass for work never done."""
    try:
        path.stat()
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False
    return True
