"""Reads a distributed checkpoint block by block, with no process group, and runs none of its code.

torch's own loader unpickles the index, and any entry that the index calls bytes, without limits.
"""

import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from runtime.errors import RunFolderError
from runtime.families.backbone import Weight

WEIGHTS, MOMENTS, UPDATES = "weights", ("exp_avg", "exp_avg_sq"), "updates"
DTYPE_FILE = "dtype.txt"


class _Record:
    """Stands in for each class that the index names, so nothing of the file's choosing runs."""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.__dict__.update(state)


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        if module in ("torch", "torch.serialization", "pathlib") or module.startswith(
            "torch.distributed.checkpoint."
        ):
            return type("Record", (_Record,), {})
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


class StoredState:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            with (folder / ".metadata").open("rb") as file:
                index = _IndexUnpickler(file).load()
            self._tensors: dict[str, Any] = index.state_dict_metadata
            self._places = {
                (key.fqn, vars(key).get("offset")): place
                for key, place in index.storage_data.items()
            }
        except Exception as error:  # Unpickling can raise anything.
            raise RunFolderError(f"cannot read {folder / '.metadata'}: {error}") from None

    @property
    def dtype(self) -> torch.dtype:
        """In which the weights were used, by engine and trainer."""
        is_rounded = (self._folder / DTYPE_FILE).read_text() == "bfloat16"
        return torch.bfloat16 if is_rounded else torch.float32

    def read(self, weight: Weight, kind: str = WEIGHTS) -> Tensor:
        """Returns a whole tensor, in fp32."""
        whole = torch.empty(weight.matrix)
        self.read_into(whole, f"{kind}/{weight.name}", weight.matrix)
        return whole.view(weight.shape)

    def read_into(
        self, target: Tensor, key: str, shape: tuple[int, int], corner: tuple[int, int] = (0, 0)
    ) -> None:
        """Fills `target` with the block at `corner` of a stored matrix of `shape`."""
        if getattr(self._tensors.get(key), "size", None) != shape:
            raise RunFolderError(f"{self._folder} holds no {key} of shape {list(shape)}")
        filled = 0
        for chunk in self._tensors[key].chunks:
            source, destination = [], []
            for ours, size, theirs, length in zip(
                corner, target.shape, chunk.offsets, chunk.sizes, strict=True
            ):
                first, end = max(ours, theirs), min(ours + size, theirs + length)
                source.append(slice(first - theirs, end - theirs))
                destination.append(slice(first - ours, end - ours))
            if all(span.start < span.stop for span in source):
                block = self._chunk(key, chunk.offsets)[tuple(source)]
                filled += target[tuple(destination)].copy_(block).numel()
        if filled != target.numel():
            raise RunFolderError(f"{self._folder} is damaged: a part of {key} is missing")

    def _chunk(self, key: str, corner: tuple[int, int]) -> Tensor:
        try:
            place = self._places[key, corner]
            with (self._folder / Path(place.relative_path).name).open("rb") as file:
                file.seek(place.offset)
                content = io.BytesIO(file.read(place.length))
            chunk: Tensor = torch.load(content, map_location="cpu", weights_only=True)
        except Exception as error:
            reason = type(error).__name__
            raise RunFolderError(
                f"{self._folder} is damaged: cannot read {key} ({reason})"
            ) from None
        return chunk
