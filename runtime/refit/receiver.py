"""An embedded engine's side of a refit: copy into the live tensors, and prove it."""

from collections.abc import Mapping

from torch import Tensor

from runtime.errors import RefitError
from runtime.refit.checksum import checksums
from runtime.refit.protocol import Bucket, Link
from runtime.refit.transports import dtype_name, open_buffer, view_of


class Receiver:
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self._opened: tuple[str, Tensor] | None = None
        self._missing = set(tensors)

    def begin(self, link: Link) -> None:
        self._missing = set(self._tensors)
        if self._opened is None or self._opened[0] != link.id:
            device = next(iter(self._tensors.values())).device
            self._opened = link.id, open_buffer(link, device)

    def load(self, bucket: Bucket) -> None:
        if self._opened is None:
            raise RefitError("the replica restarted during the refit")
        for entry in bucket.entries:
            if (tensor := self._tensors.get(entry.name)) is None:
                raise RefitError(f"the engine has no tensor named {entry.name}")
            if (entry.shape, entry.dtype) != (tensor.shape, dtype_name(tensor.dtype)):
                raise RefitError(
                    f"{entry.name} arrived as {entry.dtype} {list(entry.shape)}, and the engine "
                    f"holds {dtype_name(tensor.dtype)} {list(tensor.shape)}"
                )
            tensor.copy_(view_of(self._opened[1], entry))
        held = checksums(self._tensors[entry.name] for entry in bucket.entries)
        for entry, checksum in zip(bucket.entries, held, strict=True):
            if checksum != entry.checksum:
                raise RefitError(f"after loading, {entry.name} differs from the trainer's")
            self._missing.discard(entry.name)

    def finish(self) -> None:
        if self._missing:
            raise RefitError(
                f"{min(self._missing)} was never sent ({len(self._missing)} missing in all)"
            )

    def close(self) -> None:
        self._opened, self._missing = None, set(self._tensors)
