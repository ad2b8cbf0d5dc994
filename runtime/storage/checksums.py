"""Tells whether files are as they were. Every byte is read, in pieces that threads share."""

import hashlib
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from pathlib import Path

from runtime.errors import RunFolderError
from runtime.storage.durable import Desk

_FORMAT = 1
_PIECE_BYTES = 2**26


def fingerprint(*files: Path) -> str:
    """Hashes the files' contents, in order."""
    digest = hashlib.sha256()
    for file in files:
        if file.suffix == ".safetensors":
            digest.update(_of_weights(file.resolve(), file.stat().st_ctime_ns))
        else:
            with file.open("rb") as content:
                digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()


def write_manifest(file: Path, desk: Desk, **about: object) -> None:
    """Of all that is in the folder of `file`."""
    found = (path for path in file.parent.rglob("*") if path.is_file())
    files = {str(path.relative_to(file.parent)): _checksums(path) for path in found}
    desk.write_file(file, json.dumps({"format": _FORMAT, **about, "crc32": files}).encode())


def find_damage(manifest: Path) -> str | None:
    """Names a file that is not as `write_manifest` found it."""
    file = manifest
    try:
        if (record := json.loads(manifest.read_bytes()))["format"] != _FORMAT:
            raise RunFolderError(f"{manifest.parent} needs a newer version of Antiphon")
        for name, expected in record["crc32"].items():
            if _checksums(file := manifest.parent / name) != expected:
                return f"{file} is truncated or corrupt"
    except (OSError, ValueError, KeyError, TypeError):
        return f"{file} is missing or unreadable"
    return None


@lru_cache(maxsize=1024)
def _of_weights(file: Path, _changed: int) -> bytes:
    """A command asks several times, and they may be hundreds of gigabytes."""
    return repr(_checksums(file)).encode()


def _checksums(file: Path) -> list[int]:
    with ThreadPoolExecutor() as threads:
        starts = range(0, file.stat().st_size, _PIECE_BYTES)
        return list(threads.map(partial(_checksum, file), starts))


def _checksum(file: Path, start: int) -> int:
    with file.open("rb") as content:
        content.seek(start)
        return zlib.crc32(content.read(_PIECE_BYTES))
