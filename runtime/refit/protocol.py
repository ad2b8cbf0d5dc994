"""What the trainer, WeightSync and the replicas tell each other during a refit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from runtime.errors import RefitError

Transport = Literal["ipc", "shared-memory"]


@dataclass(frozen=True)
class Descriptor:
    """One party's side of a transfer."""

    host: str
    """Equal only for processes that can map each other's memory."""
    device: str
    """`cpu`, or a GPU's UUID."""
    dtype: str
    transports: tuple[Transport, ...]
    """What it can use, best first."""
    protocol: int = 1


@dataclass(frozen=True)
class Route:
    """How one replica gets its weights, and from which trainer rank."""

    transport: Transport
    rank: int


@dataclass(frozen=True)
class Link:
    """What a replica needs to reach a sender's buffer."""

    transport: Transport
    id: str
    """Stays the same while the buffer does, so a replica opens it once."""
    address: Any


@dataclass(frozen=True)
class Entry:
    name: str
    dtype: str
    shape: tuple[int, ...]
    offset: int
    """Bytes from the start of the buffer."""
    checksum: int


@dataclass(frozen=True)
class Bucket:
    """The tensors that the buffer holds now."""

    entries: tuple[Entry, ...]


def negotiate(trainer: Sequence[Descriptor], replica: Descriptor, name: str) -> Route:
    """Picks a route, or refuses a pair that cannot work, before anything is opened or sent."""
    for field in ("protocol", "dtype"):
        ours, theirs = getattr(trainer[0], field), getattr(replica, field)
        if ours != theirs:
            raise RefitError(
                f"{name} has {field} {theirs} and the trainer {ours}. Start both from the same "
                "version of Antiphon and the same model settings."
            )
    for transport in replica.transports:
        for rank, sender in enumerate(trainer):
            if (sender.host, sender.device) == (replica.host, replica.device):
                return Route(transport, rank)
    raise RefitError(
        f"{name} (device {replica.device}) shares no device with a trainer rank "
        f"(device {trainer[0].device}), so no transport can reach it"
    )
