"""What the trainer, WeightSync and the replicas tell each other during a refit."""

from dataclasses import dataclass
from typing import Any, Literal

Transport = Literal["ipc", "shared-memory", "nccl", "gloo", "disk", "none"]
MAPPED: tuple[Transport, ...] = ("ipc", "shared-memory")
COLLECTIVE: tuple[Transport, ...] = ("nccl", "gloo")
# Always the same, so that a server can be told to drop the group that a killed driver left.
GROUP_NAME = "antiphon"


@dataclass(frozen=True)
class Descriptor:
    """One party's side of a transfer. None is what a server does not tell."""

    host: str | None
    """Equal only for processes that can map each other's memory."""
    device: str | None
    """`cpu`, or a GPU's UUID."""
    dtype: str | None
    transports: tuple[Transport, ...]
    """What it can use, best first."""
    nccl_version: str | None = None
    cumem: str | None = None
    """Its NCCL_CUMEM_ENABLE."""
    address: str | None = None
    """Where a trainer rank listens, or the host in an attached server's URL."""
    ranks: int = 1
    """Its processes in a collective group."""
    link: str | None = None
    """The id of the `Link` that it has open."""
    drains: bool = False
    """Whether it must finish its running groups before a refit."""
    is_away: bool = False
    """Whether it must first come back to its GPU, which the first time means compiling."""
    needs_blank: bool = False
    """Whether it can prove a refit only after one of zeros."""
    protocol: int = 2


@dataclass(frozen=True)
class Route:
    """How one replica gets its weights, and from which trainer rank."""

    transport: Transport
    rank: int
    replica: Descriptor


@dataclass(frozen=True)
class Meeting:
    """Where a collective group forms. The sender is its rank 0."""

    host: str
    port: int
    ranks: int
    buffer_bytes: int


@dataclass(frozen=True)
class Link:
    """What a replica needs to reach a sender."""

    transport: Transport
    id: str
    """Stays the same while the buffer or group does, so a replica opens it once."""
    address: Any
    """A buffer's handle, a `Meeting` or a folder."""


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
    """Tensors that the buffer holds now."""

    entries: tuple[Entry, ...]
