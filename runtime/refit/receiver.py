"""An embedded engine's side of a refit: copy into the live tensors, and prove it."""

from collections.abc import Mapping

from torch import Tensor

from runtime.config.engine import RefitSettings
from runtime.errors import RefitError
from runtime.refit.checksum import checksums
from runtime.refit.protocol import COLLECTIVE, Bucket, Link
from runtime.refit.relay import Relay
from runtime.refit.transports import SharedBuffer, dtype_name, open_buffer, view_of


class Receiver:
    def __init__(self, tensors: Mapping[str, Tensor], settings: RefitSettings) -> None:
        self._tensors, self._settings = tensors, settings
        self._opened: tuple[str, Tensor] | None = None
        self._relay: Relay | None = None
        self._landing: SharedBuffer | None = None
        self._missing = set(tensors)

    @property
    def link(self) -> str | None:
        """The id of the link that is open and whole."""
        opened, relay = self._opened, self._relay
        return opened[0] if opened and (relay is None or relay.is_alive) else None

    def interrupt(self, unless: Link | None = None) -> None:
        """Ends a wait for a sender that is gone. Only this may be called from another thread."""
        if (relay := self._relay) and relay.link != unless:
            relay.close()

    def begin(self, link: Link) -> None:
        self._missing = set(self._tensors)
        if self.link == link.id:
            return
        self.close()
        device = next(iter(self._tensors.values())).device
        if link.transport not in COLLECTIVE:
            self._opened = link.id, open_buffer(link, device)
            return
        # CUDA never frees a buffer that a killed process had mapped, so it is used again.
        if self._landing is None or len(self._landing.bytes) < link.address.buffer_bytes:
            self._landing = SharedBuffer(link.address.buffer_bytes, device)
        self._relay = Relay(link, self._landing, self._settings)
        self._relay.wait()
        self._opened = link.id, self._landing.bytes

    def load(self, bucket: Bucket) -> None:
        if self._opened is None:
            raise RefitError("the replica restarted during the refit")
        if self._relay:
            self._relay.broadcast(bucket)
            self._relay.wait()
        for entry in bucket.entries:
            if (tensor := self._tensors.get(entry.name)) is None:
                raise RefitError(f"the engine has no tensor named {entry.name}")
            # A matrix may be held as runs of rows.
            shape = (
                tensor.shape if tensor.ndim < 3 else (len(tensor) * tensor.size(1), tensor.size(2))
            )
            if (entry.shape, entry.dtype) != (shape, dtype_name(tensor.dtype)):
                raise RefitError(
                    f"{entry.name} arrived as {entry.dtype} {list(entry.shape)}, and the engine "
                    f"holds {dtype_name(tensor.dtype)} {list(shape)}"
                )
            tensor.copy_(view_of(self._opened[1], entry).view_as(tensor))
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
        self.interrupt()
        self._opened, self._relay, self._missing = None, None, set(self._tensors)
