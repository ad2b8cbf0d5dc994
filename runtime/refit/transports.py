"""Lets another process on the same device map a flat buffer."""

import ctypes
import mmap
import os
import pickle
import uuid
import weakref
from pathlib import Path

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from runtime.devices import gpu_uuid
from runtime.refit.protocol import Descriptor, Entry, Link

_CLOSE_ON_EXEC = 1


def describe_process(device: torch.device, dtype: torch.dtype, cumem: str) -> Descriptor:
    if gpu := gpu_uuid(device):
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        return Descriptor(host_id(), gpu, dtype_name(dtype), ("ipc", "nccl", "gloo"), nccl, cumem)
    return Descriptor(host_id(), "cpu", dtype_name(dtype), ("shared-memory", "gloo"))


def host_id() -> str:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def view_of(buffer: Tensor, entry: Entry) -> Tensor:
    dtype = getattr(torch, entry.dtype)
    size = torch.Size(entry.shape).numel() * dtype.itemsize
    return buffer[entry.offset : entry.offset + size].view(dtype).view(entry.shape)


class SharedBuffer:
    def __init__(self, size: int, device: torch.device) -> None:
        name = uuid.uuid4().hex
        if device.type == "cuda":
            self.bytes = torch.empty(size, dtype=torch.uint8, device=device)
            # Pickled, so that WeightSync can pass it on without importing torch.
            self.link = Link("ipc", name, pickle.dumps(reduce_tensor(self.bytes)[1]))
        else:
            # An anonymous file, unlike one in /dev/shm, cannot outlive a killed process.
            # Python builds made for old systems, such as conda's, lack `os.memfd_create`.
            file = ctypes.CDLL(None).memfd_create(b"antiphon-refit", _CLOSE_ON_EXEC)
            weakref.finalize(self, os.close, file)
            os.ftruncate(file, size)
            self.bytes = torch.frombuffer(mmap.mmap(file, size), dtype=torch.uint8)
            self.link = Link("shared-memory", name, f"/proc/{os.getpid()}/fd/{file}")


def open_buffer(link: Link, device: torch.device) -> Tensor:
    if link.transport == "ipc":
        arguments = list(pickle.loads(link.address))
        # Argument 6 is the GPU's index, which differs when processes see different GPUs.
        arguments[6] = device.index
        buffer: Tensor = rebuild_cuda_tensor(*arguments)
        return buffer
    with open(link.address, "r+b") as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
