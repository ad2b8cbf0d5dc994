"""A mixture of experts, as the engine and the trainer both compute it. Nothing syncs the host."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.families.backbone import Backbone


def mix(
    hidden: Tensor, router: Tensor, shape: Backbone, run: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """Routes [tokens, hidden]. `run` takes a row for each choice, sorted, and the rows' experts."""
    # In bfloat16 many scores would tie, and two implementations would choose differently.
    scores = F.linear(hidden.float(), router.float()).softmax(dim=-1)
    shares, chosen = scores.topk(shape.experts_per_token, dim=-1)
    if shape.renormalise:
        shares = shares / shares.sum(dim=-1, keepdim=True)
    experts, order = chosen.flatten().sort(stable=True)
    outputs = run(hidden.index_select(0, order // shape.experts_per_token), experts)
    outputs = outputs.index_select(0, order.argsort()).view(*chosen.shape, -1)
    return torch.bmm(shares.to(hidden.dtype)[:, None], outputs)[:, 0]


def run_experts(gate_up: Tensor, down: Tensor, rows: Tensor, experts: Tensor) -> Tensor:
    """Two grouped GEMMs over stacked weights, for rows that are sorted by expert."""
    numbers = torch.arange(len(down), device=rows.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    gate, up = F.grouped_mm(rows, gate_up.mT, offs=ends).chunk(2, dim=1)
    return F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
