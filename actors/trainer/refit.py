"""The trainer's side of a refit, on all ranks together."""

import dataclasses
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import ray
import torch
from ray.exceptions import RayError
from torch import Tensor

from actors.trainer.world import World
from runtime.config.engine import RefitSettings
from runtime.errors import RefitError, ReplicaLostError
from runtime.refit.outlets import Outlets
from runtime.refit.protocol import Link, Route
from runtime.refit.sender import Sender
from runtime.refit.transports import describe_process
from runtime.training.base import Learner
from runtime.trajectory import Version

_ATTEMPTS = 3


class Refit:
    def __init__(
        self, world: World, trainer: Learner, weight_sync: Any, settings: RefitSettings
    ) -> None:
        self._world, self._trainer, self._sync = world, trainer, weight_sync
        self._is_frozen = settings.transport == "none"
        spec = trainer.spec
        sizes = [tensor.nbytes for _, tensor in trainer.weights()]
        self._sender = Sender(sizes, int(settings.bucket_mb * 2**20), spec.device)
        own = describe_process(spec.device, spec.dtype, settings.cumem_mode)
        own = dataclasses.replace(own, address=ray.util.get_node_ip_address())
        self._outlets = Outlets(self._sender.buffer, own, settings)
        self._descriptors = world.gather(own)

    def publish(self, version: Version) -> None:
        """Starts again when a replica dies on the way, since Serve replaces it."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                routes = self._world.ask(self._sync.plan, self._descriptors)
                if not self._is_frozen and any(r.replica.needs_blank for r in routes.values()):
                    zeros = ((name, torch.zeros_like(t)) for name, t in self._trainer.weights())
                    self._send(routes, zeros, None)
                    routes = self._world.ask(self._sync.plan, self._descriptors)
                self._send(routes, self._trainer.weights(), version)
                return
            except RefitError as error:
                failures = "; ".join(filter(None, self._world.gather(self._outlets.close())))
                if not (attempts_left and isinstance(error, ReplicaLostError)):
                    sender = f" (the sender to {failures})" if failures else ""
                    raise type(error)(f"{error}{sender}") from None

    def close(self) -> None:
        """Ends every group. It waits for no other rank, so it is safe after any failure."""
        self._outlets.close()
        if self._world.rank == 0:
            with suppress(RayError):
                ray.get(self._sync.release.remote())

    def _send(
        self,
        routes: Mapping[str, Route],
        tensors: Iterable[tuple[str, Tensor]],
        version: Version | None,
    ) -> None:
        links = self._open(routes)
        self._world.ask(self._sync.begin, links)
        for bucket in () if self._is_frozen else self._sender.buckets(tensors):
            if any(link.transport == "disk" for link in links.values()):
                self._world.lead(partial(self._outlets.write, bucket))
            self._world.ask(self._sync.deliver, bucket)
            self._outlets.send(bucket)
        self._world.ask(self._sync.commit, version)
        self._outlets.remove_files()

    def _open(self, routes: Mapping[str, Route]) -> dict[str, Link]:
        own: dict[str, Link] | RefitError
        try:
            own = self._outlets.open(
                {n: r for n, r in routes.items() if r.rank == self._world.rank}
            )
        except RefitError as error:
            own = error
        links: dict[str, Link] = {}
        for of_rank in self._world.gather(own):
            if isinstance(of_rank, RefitError):
                raise of_rank
            links |= of_rank
        return links
