"""Lets megatron-core, which assumes CUDA, run on a CPU.

Megatron's own modules are given a view of `torch` in which "cuda" means the CPU. The real `torch`
is left as it is, so nothing else in the process is affected, and no tensor operation slows down.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch


class _Overlay:
    """A module with a few names replaced."""

    def __init__(self, module: ModuleType, **replaced: Any) -> None:
        self.__dict__.update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        value = self.__dict__[name] = getattr(self._module, name)
        return value


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if kwargs.get("device") == "cuda":
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _nothing(*_: Any, **__: Any) -> None:
    return None


@functools.cache
def _torch_without_cuda() -> _Overlay:
    cuda = _Overlay(
        torch.cuda,
        current_device=lambda: "cpu",
        synchronize=_nothing,
        Stream=torch.cpu.Stream,
        current_stream=torch.cpu.current_stream,
        default_stream=torch.cpu.current_stream,
        stream=contextlib.nullcontext,
        is_current_stream_capturing=lambda: False,
    )
    factories = ("empty", "full", "ones", "tensor", "zeros")
    return _Overlay(torch, cuda=cuda, **{name: _on_cpu(getattr(torch, name)) for name in factories})


def adapt_megatron() -> None:
    """Covers the megatron modules that have been imported so far."""
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.core") and vars(module).get("torch") is torch:
            vars(module)["torch"] = _torch_without_cuda()
    buffers = vars(sys.modules["megatron.core.distributed.param_and_grad_buffer"])
    buffers["dist_all_gather_func"] = _among_several(torch.distributed.all_gather_into_tensor)
    buffers["dist_reduce_scatter_func"] = _among_several(torch.distributed.reduce_scatter_tensor)


def _among_several(collective: Callable[..., Any]) -> Callable[..., Any]:
    """A rank that is alone has its result in place, and gloo would copy the model for nothing."""

    def run(output: torch.Tensor, given: torch.Tensor, *, group: Any, **options: Any) -> Any:
        is_in_place = group.size() == 1 and output.data_ptr() == given.data_ptr()
        return None if is_in_place else collective(output, given, group=group, **options)

    return run


@contextlib.contextmanager
def passing_for_cuda(device: torch.device) -> Iterator[None]:
    """As they are built, optimizers check `Tensor.type()`, and tied stages call `Tensor.cuda()`."""

    def cuda_type(tensor: torch.Tensor) -> str:
        return f"torch.cuda.{torch._C.TensorBase.type(tensor).rpartition('.')[2]}"

    replaced = [(torch.nn.Parameter, "type", cuda_type), (torch.Tensor, "cuda", lambda x: x)]
    replaced = [] if device.type == "cuda" else replaced
    for owner, name, method in replaced:
        setattr(owner, name, method)
    try:
        yield
    finally:
        for owner, name, _ in replaced:
            delattr(owner, name)
