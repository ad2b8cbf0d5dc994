"""One rank of a collective group, in a disposable process that maps its owner's buffer.

NCCL can wait for ever, and torch answers a failed collective by aborting the process. So neither a
Train worker nor a replica joins a group itself: leaving one, in any state, is killing the relay.
"""

import os
import socket
import sys
import uuid
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Self

import psutil
import torch
import torch.distributed as dist

from runtime.config.engine import RefitSettings
from runtime.errors import RefitError
from runtime.processes import Child
from runtime.refit.protocol import GROUP_NAME, Bucket, Link, Meeting, Transport
from runtime.refit.transports import SharedBuffer, open_buffer, view_of

# The owner keeps the deadlines; torch's would only race with them.
_NEVER = timedelta(days=1)


@dataclass(frozen=True)
class _Orders:
    group: Link
    buffer: Link
    device: torch.device
    listener: int | None
    """The sender's listening socket. A receiver has none."""


class Relay:
    def __init__(
        self,
        link: Link,
        buffer: SharedBuffer,
        settings: RefitSettings,
        listener: int | None = None,
        *,
        shares_gpu: bool = False,
    ) -> None:
        """Returns at once. The first `wait` ends when the relay is ready to meet the others."""
        self.link, self._timeout = link, settings.timeout
        self._pipe, theirs = Pipe()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "NCCL_CUMEM_ENABLE": settings.cumem_mode,
            # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
            **({"NCCL_HOSTID": link.id} if shares_gpu else {}),
        }
        with theirs:
            files = [theirs.fileno(), *([] if listener is None else [listener])]
            command = [sys.executable, "-c", f"from {__name__} import serve; serve({files[0]})"]
            self._child = Child(command, environment, files=files)
        self._pipe.send(_Orders(link, buffer.link, buffer.bytes.device, listener))

    @classmethod
    def sending(
        cls,
        backend: Transport,
        host: str,
        receivers: int,
        buffer: SharedBuffer,
        settings: RefitSettings,
        *,
        shares_gpu: bool,
    ) -> Self:
        with socket.create_server((host, 0), family=_family(host)) as listener:
            meeting = Meeting(host, listener.getsockname()[1], 1 + receivers, len(buffer.bytes))
            link = Link(backend, uuid.uuid4().hex, meeting)
            return cls(link, buffer, settings, listener.fileno(), shares_gpu=shares_gpu)

    @property
    def is_alive(self) -> bool:
        return self._child.is_alive

    def broadcast(self, bucket: Bucket) -> None:
        """Returns at once. A receiver then `wait`s; a sender hears from the replica instead."""
        try:
            self._pipe.send(bucket)
        except OSError:
            self._child.kill()

    def wait(self) -> None:
        try:
            if self._pipe.poll(self._timeout):
                self._pipe.recv()
                return
            what = f"did not finish in refit.timeout={self._timeout:g} s"
        except (EOFError, OSError):
            what = "failed"
        raise RefitError(f"the {self.link.transport} transfer {what}: {self.last_words()}")

    def last_words(self) -> str:
        return self._child.last_words()

    def close(self) -> None:
        """May be called from any thread, and ends a `wait`."""
        self._child.kill()


def serve(file: int) -> None:
    pipe = Connection(file)
    orders: _Orders = pipe.recv()
    meeting, is_sender = orders.group.address, orders.listener is not None
    if orders.device.type == "cuda":
        torch.cuda.set_device(orders.device)
    buffer = open_buffer(orders.buffer, orders.device)
    store = dist.TCPStore(
        meeting.host,
        meeting.port,
        is_master=is_sender,
        timeout=_NEVER,
        wait_for_workers=False,
        master_listen_fd=orders.listener,
    )
    pipe.send(None)
    group = _join(orders.group, store, 0 if is_sender else 1)
    while True:
        for work in [group.broadcast(view_of(buffer, e), 0) for e in pipe.recv().entries]:
            work.wait()
        if buffer.is_cuda:
            torch.cuda.synchronize()
        if not is_sender:
            pipe.send(None)


def _join(link: Link, store: dist.Store, rank: int) -> Any:
    """The prefixes are the ones under which SGLang's ranks look for us."""
    for prefix in (GROUP_NAME, f"{GROUP_NAME}/", "cuda/" if link.transport == "nccl" else "cpu/"):
        store = dist.PrefixStore(prefix, store)
    address = _own_address(link.address)
    if link.transport == "nccl":
        for name, addresses in psutil.net_if_addrs().items():
            if any(found.address == address for found in addresses):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={name}")
        nccl = dist.ProcessGroupNCCL.Options()
        nccl._timeout = _NEVER
        return dist.ProcessGroupNCCL(store, rank, link.address.ranks, nccl)
    gloo: Any = dist.ProcessGroupGloo
    options = gloo._Options()
    options._timeout, options._devices = _NEVER, [gloo.create_device(hostname=address)]
    return gloo(store, rank, link.address.ranks, options)


def _own_address(meeting: Meeting) -> str:
    """The address from which this node reaches the sender. Nothing is sent."""
    with socket.socket(_family(meeting.host), socket.SOCK_DGRAM) as route:
        route.connect((meeting.host, meeting.port))
        return str(route.getsockname()[0])


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET
