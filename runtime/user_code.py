"""Loads a user's function or class, and notices when its file is edited."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from runtime.errors import SettingsError, describe
from runtime.imports import naming_extras, without_collections
from runtime.storage.checksums import fingerprint


def load_function(reference: str, role: str, *parameters: str) -> Callable[..., Any]:
    """Imports "package.module:name" or "path/to/file.py:name"."""
    with _loading(f"the {role} '{reference}'"):
        function: Callable[..., Any] = getattr(_import(reference), reference.rpartition(":")[2])
    try:
        inspect.signature(function).bind(*parameters)
    except (TypeError, ValueError) as error:
        raise SettingsError(
            f"the {role} '{reference}' must take ({', '.join(parameters)}): {error}"
        ) from None
    return function


def source_file(reference: str) -> Path | None:
    """The file that a reference names. A built-in module has none."""
    with _loading(f"'{reference}'"):
        file = getattr(_import(reference), "__file__", None)
    return Path(file) if file else None


def fingerprint_code(reference: str) -> str:
    """Covers its name and its file, and not what that file imports."""
    file = source_file(reference)
    return f"{reference.rpartition(':')[2]} {fingerprint(file) if file else ''}"


def require_unedited(code: Mapping[str, str]) -> None:
    """Takes fingerprints by reference. A process that replaces a dead one reads the files anew."""
    for reference, expected in code.items():
        with suppress(OSError):
            if fingerprint_code(reference) == expected:
                continue
        raise SettingsError(
            f"'{reference}' was moved or edited during the run, and a new process must load it. "
            "Undo that, or resume with accept_edited_code=true."
        )


@contextmanager
def _loading(what: str) -> Iterator[None]:
    try:
        with naming_extras(), without_collections():
            yield
    except (Exception, SystemExit) as error:
        reason = error if isinstance(error, SettingsError) else describe(error)
        raise SettingsError(f"cannot load {what}: {reason}") from None


def _import(reference: str) -> ModuleType:
    source = reference.rpartition(":")[0]
    if source.endswith(".py"):
        return _import_file(Path(source).expanduser().resolve())
    return importlib.import_module(source)


@cache
def _import_file(path: Path) -> ModuleType:
    # The prefix keeps a file called `math.py` from replacing the module of that name.
    spec = importlib.util.spec_from_file_location(f"antiphon_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module
