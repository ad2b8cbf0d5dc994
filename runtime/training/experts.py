"""A mixture-of-experts MLP whose experts are spread, each one whole, over a group of ranks."""

from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn import Parameter

from runtime.families.backbone import Backbone
from runtime.families.experts import mix, run_experts


class Experts(torch.nn.Module):
    """Takes the place of Megatron's MLP. It drops no token, and adds no loss."""

    def __init__(
        self, shape: Backbone, device: torch.device, config: TransformerConfig, **_: Any
    ) -> None:
        super().__init__()
        self._shape, self._group = shape, parallel_state.get_expert_model_parallel_group()
        held = shape.experts // self._group.size()

        def new(*size: int, **marks: bool) -> Parameter:
            parameter = Parameter(torch.empty(size, device=device, dtype=config.params_dtype))
            vars(parameter).update(marks)
            return parameter

        # By these marks Megatron knows over which ranks to sum each gradient.
        self.router = new(shape.experts, shape.hidden, sequence_parallel=True)
        spread = {"allreduce": False, "tensor_model_parallel": True}
        self.gate_up = new(held, 2 * shape.ffn, shape.hidden, **spread)
        self.down = new(held, shape.hidden, shape.ffn, **spread)

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        run = self._run_here if self._group.size() == 1 else self._run_at_owners
        return mix(hidden[:, 0], self.router, self._shape, run)[:, None], None

    def _run_here(self, rows: Tensor, experts: Tensor) -> Tensor:
        return run_experts(self.gate_up, self.down, rows, experts) if len(rows) else rows

    def _run_at_owners(self, rows: Tensor, experts: Tensor) -> Tensor:
        group, held = self._group, len(self.down)
        sent = torch.bincount(experts, minlength=self._shape.experts)
        received = all_to_all(group, sent)
        outgoing, incoming = torch.stack([sent, received]).view(2, -1, held).sum(dim=2).tolist()
        rows = all_to_all(group, rows, incoming, outgoing)
        own, order = (torch.repeat_interleave(received) % held).sort(stable=True)
        outputs = self._run_here(rows.index_select(0, order), own).index_select(0, order.argsort())
        returned: Tensor = all_to_all(group, outputs, outgoing, incoming)
        return returned
