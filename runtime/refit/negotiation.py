"""Picks a route, or refuses a pair that cannot work, before anything is opened or sent."""

from collections.abc import Sequence

from runtime.errors import RefitError
from runtime.refit.protocol import COLLECTIVE, MAPPED, Descriptor, Route, Transport

_OR_DISK = "For a server, refit.transport=disk also works."


def negotiate(
    trainer: Sequence[Descriptor],
    replica: Descriptor,
    name: str,
    wanted: Transport | None = None,
    turn: int = 0,
) -> Route:
    """`turn` spreads the replicas over the ranks that could send to them."""
    for field, fix in (
        ("protocol", "Start both from the same version of Antiphon."),
        ("dtype", "Set model.dtype, or restart the replica with the trainer's."),
    ):
        if (theirs := getattr(replica, field)) is not None:
            _require_equal(name, field, theirs, getattr(trainer[0], field), fix)
    if wanted and wanted not in replica.transports:
        raise RefitError(
            f"{name} cannot use refit.transport={wanted}; it can use "
            f"{', '.join(replica.transports)}"
        )
    place = replica.host, replica.device
    beside = [rank for rank, sender in enumerate(trainer) if (sender.host, sender.device) == place]
    for transport in [wanted] if wanted else replica.transports:
        if transport in COLLECTIVE:
            ranks = [rank for rank in range(len(trainer)) if rank not in beside] or beside
            rank = ranks[turn % len(ranks)]
            _check_group(trainer[rank], replica, name, transport)
            return Route(transport, rank, replica)
        if transport not in MAPPED:
            return Route(transport, 0, replica)
        if beside:
            return Route(transport, beside[0], replica)
    raise RefitError(
        f"{name} (device {replica.device}) shares no device with a trainer rank (device "
        f"{trainer[0].device}), so refit.transport={wanted} cannot reach it. Remove that setting."
    )


def notice_of(route: Route, wanted: Transport | None) -> str | None:
    """What the user should know about a route."""
    if route.transport == "none":
        return "the server stays frozen: samples and evaluations come from its own weights"
    if route.transport == "disk" and not wanted:
        return (
            f"the server at {route.replica.address} does not report its NCCL settings, so it is "
            "refitted through shared disk. For NCCL, set engine.nccl_version and engine.nccl_cumem."
        )
    return None


def _check_group(sender: Descriptor, replica: Descriptor, name: str, backend: Transport) -> None:
    if backend not in sender.transports:
        fix = f"Run both on GPUs, or both on CPUs. {_OR_DISK}"
        _require_equal(name, "backend", backend, sender.transports[-1], fix)
    if backend == "nccl":
        if replica.nccl_version is None or replica.cumem is None:
            raise RefitError(
                f"{name} does not report its NCCL version and CUMEM mode, and a mismatch would "
                "hang it. Declare them as engine.nccl_version and engine.nccl_cumem."
            )
        fix = f"Install the same build of torch on both. {_OR_DISK}"
        _require_equal(name, "NCCL version", replica.nccl_version, sender.nccl_version, fix)
        fix = f"Restart it with NCCL_CUMEM_ENABLE={sender.cumem}, or set refit.cumem to match it."
        _require_equal(name, "CUMEM mode", replica.cumem, sender.cumem, fix)
    if replica.address and _is_loopback(sender.address) and not _is_loopback(replica.address):
        raise RefitError(
            f"{name} is at {replica.address}, and the trainer listens only on {sender.address}. "
            f"Train on a cluster that it can reach (set RAY_ADDRESS). {_OR_DISK}"
        )


def _require_equal(name: str, what: str, theirs: object, ours: object, fix: str) -> None:
    if theirs != ours:
        raise RefitError(f"{name} has {what} {theirs} and the trainer {ours}. {fix}")


def _is_loopback(host: str | None) -> bool:
    return host in ("localhost", "::1") or str(host).startswith("127.")
