"""The ways out of one trainer rank: its buffer, a relay for each far replica, and files."""

import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path

from runtime.config.engine import RefitSettings
from runtime.errors import RefitError, RunFolderError
from runtime.families.files import save_tensors
from runtime.refit.protocol import COLLECTIVE, MAPPED, Bucket, Descriptor, Link, Route
from runtime.refit.relay import Relay
from runtime.refit.transports import SharedBuffer, view_of


class Outlets:
    """Each replica has a group of its own, so that one's death leaves no other in a collective."""

    def __init__(self, buffer: SharedBuffer, own: Descriptor, settings: RefitSettings) -> None:
        self._buffer, self._own, self._settings = buffer, own, settings
        self._relays: dict[str, Relay] = {}
        self._folder: Path | None = None

    def open(self, routes: Mapping[str, Route]) -> dict[str, Link]:
        """No replica is asked to meet a relay before that is known to run."""
        self.remove_files()
        for name, relay in list(self._relays.items()):
            if not (
                name in routes and relay.is_alive and routes[name].replica.link == relay.link.id
            ):
                self._relays.pop(name).close()
        new = [n for n, r in routes.items() if r.transport in COLLECTIVE and n not in self._relays]
        for name in new:
            self._relays[name] = self._start_relay(routes[name])
        for name in new:
            self._relays[name].wait()
        return {name: self._link(name, route) for name, route in routes.items()}

    def send(self, bucket: Bucket) -> None:
        for relay in self._relays.values():
            relay.broadcast(bucket)

    def write(self, bucket: Bucket) -> None:
        if self._folder is None:
            return
        tensors = {e.name: view_of(self._buffer.bytes, e).cpu().clone() for e in bucket.entries}
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            file = self._folder / f"{bucket.entries[0].name}.safetensors"
            save_tensors(tensors, file)
        except (OSError, RunFolderError) as error:
            raise RefitError(
                f"cannot write to refit.folder={self._folder.parent}: {error}"
            ) from None

    def remove_files(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None

    def close(self) -> str:
        """Returns what the relays that failed had to say."""
        relays, self._relays = self._relays, {}
        failed = [f"{name}: {r.last_words()}" for name, r in relays.items() if not r.is_alive]
        for relay in relays.values():
            relay.close()
        self.remove_files()
        return "; ".join(failed)

    def _start_relay(self, route: Route) -> Relay:
        assert self._own.address
        return Relay.sending(
            route.transport,
            self._own.address,
            route.replica.ranks,
            self._buffer,
            self._settings,
            shares_gpu=route.replica.device == self._own.device,
        )

    def _link(self, name: str, route: Route) -> Link:
        if route.transport in MAPPED:
            return self._buffer.link
        if route.transport in COLLECTIVE:
            return self._relays[name].link
        if route.transport == "none":
            return Link("none", "none", None)
        assert self._settings.folder
        # A new name each time, so that no cache of a shared file system can serve old files.
        self._folder = self._folder or self._settings.folder.absolute() / uuid.uuid4().hex
        return Link("disk", self._folder.name, str(self._folder))
