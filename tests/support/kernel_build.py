"""Compiles the kernels down to an H100's machine code, with no GPU. None of them runs.

The interpreter takes much that the compiler refuses, and knows nothing of shared memory.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from runtime.engines.embedded import overlap
from tests.support import kernel_check as check

SHARED_BYTES, PROCESSORS = 227 * 1024, 132


def build(kernel, grid):
    def launch(*arguments, **options):
        built = kernel.warmup(*arguments, grid=grid, **options)
        assert built.asm["cubin"] and built.metadata.shared <= SHARED_BYTES, built.metadata
        print(kernel.__name__)

    return launch


triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
    )
)
triton.JITFunction.__getitem__ = build
torch.cuda.get_device_capability = lambda _: (9, 0)
for module in (check.decoding, check.layer_kernels):
    module.options = lambda _: overlap.options(torch.device("cuda"))
check.layer_kernels._room_for_programs = lambda *_: PROCESSORS
check.training._is_roomy = lambda _: True
check.assert_close = lambda *_: None
check.check_in_bfloat16()
