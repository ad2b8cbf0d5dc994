"""Where a process computes, and the few operations that differ between CPU and GPU."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any, Protocol

import torch

from runtime.config.run import ModelSettings


class Movable(Protocol):
    """What can give its GPU memory up, for `placement.take_turns`."""

    def arrive(self) -> None: ...

    def leave(self) -> None: ...


def claim_device(kind: str, *, sharers: int = 1, deterministic: bool = False) -> torch.device:
    """Sets this process's thread count, which Ray leaves at 1, and returns its device."""
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(1 if deterministic else max(1, min(cores // sharers, _MOST_THREADS)))
    if kind == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    _keep_freed_memory()
    return _CPU


def _keep_freed_memory() -> None:
    """glibc would unmap each large tensor, and a third of a step would go on faulting pages in."""
    trim_threshold, top_pad, mmap_max = -1, -2, -4
    for option, value in ((trim_threshold, -1), (top_pad, 2**26), (mmap_max, 0)):
        ctypes.CDLL(None).mallopt(option, value)


_CPU = torch.device("cpu")
_MOST_THREADS = 16
_COMPILED_ON = "cuda"
# It would compile again for lengths past a threshold.
_OPTIONS: dict[str, Any] = {"triton.mix_order_reduction": False}


def grow_in_place() -> None:
    """Lets the GPU's allocator extend its blocks, so that tensors of ever new sizes leave no holes.

    What it allocates from now on cannot be mapped by another process.
    """
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")


def gpu_uuid(device: torch.device) -> str | None:
    return f"GPU-{torch.cuda.get_device_properties(device).uuid}" if device.type == "cuda" else None


def has_fast_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()


def compute_dtype(model: ModelSettings, device: str) -> torch.dtype:
    if model.dtype == "auto":
        return torch.bfloat16 if device == "cuda" else torch.float32
    dtype: torch.dtype = getattr(torch, model.dtype)
    return dtype


def prepare_compiler() -> None:
    # Each model shape, dtype and grad mode is a variant of its own.
    torch._dynamo.config.recompile_limit = 64
    # Or, while one thread compiles, every compiled call on another would raise.
    torch._dynamo.config.force_compile_during_fx_trace = True


def fused[**P, R](
    *by_rows: int, any_shape: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compiles a function for GPU tensors, and leaves it eager for CPU ones.

    `by_rows` lists the arguments whose first dimension varies, so new lengths do not recompile.
    With `any_shape` every dimension may vary, at some cost in speed.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.cache
        def compiled() -> Callable[..., Any]:
            prepare_compiler()
            return torch.compile(function, dynamic=any_shape, fullgraph=True, options=_OPTIONS)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if args[0].device.type != _COMPILED_ON:
                return function(*args, **kwargs)
            for index in by_rows:
                torch._dynamo.maybe_mark_dynamic(args[index], 0)
            return compiled()(*args, **kwargs)

        return call

    return decorate
