"""The ranks of one Ray Train job, and how they keep in step."""

import os
import socket
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist
from ray.exceptions import RayTaskError
from ray.train.collective import broadcast_from_rank_zero

from deployments.client import unwrap
from runtime.config.run import Settings
from runtime.devices import claim_device
from runtime.errors import AntiphonError


class World:
    def __init__(self, kind: str, settings: Settings) -> None:
        context = ray.train.get_context()
        self.rank, self.size = context.get_world_rank(), context.get_world_size()
        if kind == "cuda":
            visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            torch.cuda.set_device(index := visible.index(str(ray.get_gpu_ids()[0])))
            # torch binds an NCCL group to this GPU, whichever is the current one.
            os.environ["LOCAL_RANK"] = str(index)
        sharers = context.get_local_world_size()
        self.device = claim_device(kind, sharers=sharers, deterministic=settings.deterministic)
        self.timeout, refit = settings.train.timeout, settings.refit
        wait = timedelta(seconds=self.timeout)
        dist.init_process_group(
            "nccl" if kind == "cuda" else "gloo",
            store=self._rendezvous(wait),
            rank=self.rank,
            world_size=self.size,
            timeout=wait,
        )
        # Rank 0 waits for replicas under deadlines of their own, which must come first.
        longer = wait + timedelta(seconds=3 * refit.start_timeout + refit.drain_timeout)
        self._control, self._verdicts = self._group(wait), self._group(longer)

    def _group(self, timeout: timedelta) -> Any:
        return dist.new_group(backend="gloo", timeout=timeout) if self.size > 1 else None

    def gather[T](self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self._control)
        return values

    def lead[T](self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 once all ranks are here; they all get its result or our error.

        Any other error may not survive pickling. Rank 0 alone raises it, which ends the job.
        """
        self.gather(None)
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (AntiphonError, RayTaskError) as error:
                outcome = [unwrap(error)]
                if isinstance(outcome[0], RayTaskError):
                    raise
        if self.size > 1:
            dist.broadcast_object_list(outcome, 0, self._verdicts)
        if isinstance(outcome[0], BaseException):
            raise outcome[0]
        result: T = outcome[0]
        return result

    def ask(self, method: Any, *arguments: Any) -> Any:
        """Calls an actor's method, once for all ranks."""
        return self.lead(lambda: ray.get(method.remote(*arguments)))

    def _rendezvous(self, wait: timedelta) -> dist.Store:
        if self.size == 1:
            return dist.HashStore()
        if self.rank:
            host, port = broadcast_from_rank_zero(None)
            return dist.TCPStore(host, port, self.size, timeout=wait)
        listener = socket.create_server((ray.util.get_node_ip_address(), 0))
        host, port = broadcast_from_rank_zero(listener.getsockname())
        return dist.TCPStore(
            host, port, self.size, is_master=True, timeout=wait, master_listen_fd=listener.detach()
        )
