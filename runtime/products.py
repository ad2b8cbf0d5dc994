"""Matrix products: which library takes them on a CPU, and where a weight's gradient goes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_VECTORS = torch.backends.cpu.get_cpu_capability()
# torch's own choice, MKL, leaves AMD's AVX-512 unused, and then has under half of oneDNN's speed.
_MKL_IS_FAST = _VECTORS != "AVX512" or "Intel" in torch.cpu.get_capabilities().get("cpu_name", "")
# oneDNN compiles a kernel for each shape, which a narrow matrix does not repay.
_NARROWEST = 384
_FEW_ROWS = 128


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, with a gradient."""
    total = gradient_total(weight)
    if total is None and not _suits_onednn(weight):
        return F.linear(rows, weight)
    if not (rows.requires_grad or weight.requires_grad):
        return product(rows, weight)
    result: Tensor = _Linear.apply(rows, weight, total)
    return result


def product(rows: Tensor, weight: Tensor, *, any_strides: bool = False) -> Tensor:
    """The same, with no gradient. `any_strides` suits a result that only feeds the next product."""
    if _suits_onednn(weight):
        # Both libraries pack their second factor anew in every call, so it should be the smaller.
        if rows.dim() == 2 and len(rows) <= _FEW_ROWS and weight.is_contiguous():
            result = _onednn(weight, rows).T
            return result if any_strides else result.contiguous()
        if not _MKL_IS_FAST:
            return _onednn(rows, weight)
    return F.linear(rows, weight)


def fp32_logits(hidden: Tensor, head: Tensor) -> Tensor:
    """Keeps the product's fp32 accumulator: bfloat16 would round a logit of 20 by up to 0.06."""
    if hidden.is_cuda and hidden.dtype != torch.float32:
        return torch.mm(hidden, head.T, out_dtype=torch.float32)
    return product(hidden.float(), head.float())


def gradient_total(weight: Tensor) -> Tensor | None:
    """Megatron's fp32 sum of a trained weight's gradients, where a product can add to it."""
    can_add = weight.dtype == (torch.bfloat16 if weight.is_cuda else torch.float32)
    return getattr(weight, "main_grad", None) if can_add and weight.requires_grad else None


def add_gradient(total: Tensor, upstream: Tensor, rows: Tensor) -> None:
    """Spares writing a weight's gradient out, rounded, and reading it back."""
    if _suits_onednn(total) and not _MKL_IS_FAST:
        total += _onednn(upstream.T, rows.T)
    elif total.dtype == rows.dtype:
        total.addmm_(upstream.T, rows)
    else:
        torch.addmm(total, upstream.T, rows, out_dtype=total.dtype, out=total)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, total: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        context.total = total
        return product(rows, weight)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        rows, weight = context.saved_tensors
        total, returned = destination(context, weight)
        if total is not None:
            add_gradient(total, upstream.flatten(0, -2), rows.flatten(0, -2))
        return product(upstream, weight.T), returned, None


def destination(context: Any, weight: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """What a backward pass adds its second input's gradient to, and what it returns for it."""
    if context.total is not None or not context.needs_input_grad[1]:
        return context.total, None
    return (zeros := torch.zeros_like(weight)), zeros


def _suits_onednn(weight: Tensor) -> bool:
    if weight.is_cuda or weight.dtype != torch.float32:
        return False
    return _VECTORS in ("AVX2", "AVX512") and min(weight.shape) >= _NARROWEST


def _onednn(rows: Tensor, weight: Tensor) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return result
