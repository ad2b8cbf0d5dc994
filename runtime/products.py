"""Matrix products. On a CPU with AVX-512, large fp32 ones go to oneDNN.

torch gives them to MKL, which on AMD's processors runs at less than half of oneDNN's speed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
# oneDNN compiles a kernel for each shape, which a narrow matrix does not repay.
_NARROWEST = 512


def _suits_onednn(weight: Tensor) -> bool:
    if weight.is_cuda or weight.dtype != torch.float32:
        return False
    return _HAS_AVX512 and min(weight.shape) >= _NARROWEST


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, with a gradient."""
    if _suits_onednn(weight):
        flat: Tensor = _OneDnnLinear.apply(rows.flatten(0, -2), weight)  # type: ignore[no-untyped-call]
        return flat.view(*rows.shape[:-1], len(weight))
    if (total := gradient_total(weight)) is not None:
        summing: Tensor = _SummingLinear.apply(rows, weight, total)  # type: ignore[no-untyped-call]
        return summing
    return F.linear(rows, weight)


def fp32_logits(hidden: Tensor, head: Tensor) -> Tensor:
    """Keeps the product's fp32 accumulator: bfloat16 would round a logit of 20 by up to 0.06."""
    if hidden.is_cuda and hidden.dtype != torch.float32:
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    return linear(hidden.float(), head.float())


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, with no gradient."""
    return _onednn(rows, weight) if _suits_onednn(weight) else rows @ weight.T


def gradient_total(weight: Tensor) -> Tensor | None:
    """Megatron's fp32 sum of a trained weight's gradients, where a product can add to it."""
    can_add = weight.is_cuda and weight.dtype == torch.bfloat16 and weight.requires_grad
    return getattr(weight, "main_grad", None) if can_add else None


def add_gradient(total: Tensor, upstream: Tensor, rows: Tensor) -> None:
    """Spares writing a weight's gradient out, rounded, and reading it back."""
    if _suits_onednn(total):
        total += _onednn(upstream.T, rows.T)
    elif total.dtype == rows.dtype:
        total.addmm_(upstream.T, rows)
    else:
        torch.addmm(total, upstream.T, rows, out_dtype=total.dtype, out=total)


class _SummingLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, total: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        context.total = total
        return F.linear(rows, weight)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        rows, weight = context.saved_tensors
        add_gradient(context.total, upstream.flatten(0, -2), rows.flatten(0, -2))
        return upstream @ weight, None, None


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor) -> Tensor:
        context.save_for_backward(rows, weight)
        return _onednn(rows, weight)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        rows, weight = context.saved_tensors
        return _onednn(upstream, weight.T), _onednn(upstream.T, rows.T)


def _onednn(rows: Tensor, weight: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return result
