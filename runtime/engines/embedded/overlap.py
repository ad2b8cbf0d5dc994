"""Lets a kernel start while the one before it still runs, on GPUs that can (H100 and later).

A decoding step is hundreds of kernels of a few microseconds each, so their launches add up. A
kernel that is launched with `options` must call `wait` before it touches what an earlier one does.
"""

import functools

import torch
import triton
import triton.language as tl
from triton.language.extra import cuda


@functools.cache
def options(device: torch.device) -> dict[str, bool]:
    overlaps = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 9
    return {"OVERLAPS": overlaps, "launch_pdl": overlaps, "enable_fp_fusion": True}


@triton.jit  # type: ignore[untyped-decorator]
def wait(OVERLAPS: tl.constexpr) -> None:
    """Until all earlier kernels have ended."""
    if OVERLAPS:
        cuda.gdc_wait()


@triton.jit  # type: ignore[untyped-decorator]
def start_next(OVERLAPS: tl.constexpr) -> None:
    if OVERLAPS:
        cuda.gdc_launch_dependents()
