"""Reads and writes the files of a model folder."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from runtime.errors import ModelError, RunFolderError
from runtime.paths import exists

INDEX = "model.safetensors.index.json"
ORIGIN = "antiphon.json"
_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


@contextmanager
def reading(file: Path) -> Iterator[None]:
    """For a file that a library parses: tokenizers and transformers raise all kinds of errors."""
    try:
        yield
    except Exception as error:
        raise ModelError(f"cannot read {file}: {' '.join(str(error).split())[:300]}") from None


def read_json(file: Path) -> dict[str, Any]:
    with reading(file):
        content = json.loads(file.read_bytes())
    if not isinstance(content, dict):
        raise ModelError(f"{file} must hold a JSON object")
    return content


def save_tensors(tensors: dict[str, Tensor], file: Path) -> None:
    """safetensors lets only the owner read, and a server or a colleague may be another user."""
    file.touch()
    mode = file.stat().st_mode
    try:
        save_file(tensors, file, metadata={"format": "pt"})
    except SafetensorError as error:  # It has removed what it wrote, so the disk may not look full.
        raise RunFolderError(f"cannot write {file}: {error}") from None
    file.chmod(mode)


class StoredTensors:
    """A folder's safetensors, read one at a time. Its index, if any, says which ones count."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / INDEX).get("weight_map") if exists(folder / INDEX) else None
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        """Of the floating-point tensors."""
        self._files: dict[str, Path] = {}
        for shard in sorted(set(index.values())) if index else ["model.safetensors"]:
            try:
                with safe_open(folder / shard, "pt") as file:
                    for name in file.keys():  # noqa: SIM118 (not a dict)
                        if index is None or index.get(name) == shard:
                            stored = file.get_slice(name)
                            self.shapes[name] = tuple(stored.get_shape())
                            if dtype := _FLOATS.get(stored.get_dtype()):
                                self.dtypes[name] = dtype
                            self._files[name] = folder / shard
            except (OSError, SafetensorError) as error:
                raise ModelError(f"cannot read {folder / shard}: {error}") from None

    def read(self, name: str) -> Tensor:
        with safe_open(self._files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor
