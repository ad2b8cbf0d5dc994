"""The trainer's side of a refit, on all ranks together."""

import math
from typing import Any

from actors.trainer.world import World
from runtime.config.engine import RefitSettings
from runtime.errors import ReplicaLostError
from runtime.refit.sender import Sender
from runtime.refit.transports import describe_process
from runtime.training.trainer import Trainer
from runtime.trajectory import Version

_ATTEMPTS = 3


class Refit:
    def __init__(
        self, world: World, trainer: Trainer, weight_sync: Any, settings: RefitSettings
    ) -> None:
        self._world, self._trainer, self._sync = world, trainer, weight_sync
        spec = trainer.spec
        sizes = [math.prod(weight.shape) * spec.dtype.itemsize for weight in spec.family.weights]
        self._sender = Sender(sizes, int(settings.bucket_mb * 2**20), spec.device)
        self._descriptors = world.gather(describe_process(spec.device, spec.dtype))
        self._links = world.gather(self._sender.link)

    def publish(self, version: Version) -> None:
        """Starts again when a replica dies on the way, since Serve replaces it."""
        for attempts_left in reversed(range(_ATTEMPTS)):
            try:
                self._world.ask(self._sync.begin, self._descriptors, self._links)
                for bucket in self._sender.buckets(self._trainer.weights()):
                    self._world.ask(self._sync.deliver, bucket)
                self._world.ask(self._sync.commit, version)
                return
            except ReplicaLostError:
                if not attempts_left:
                    raise
