"""Which block of each checkpoint tensor a rank holds, where, and how the ranks make it whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor
from torch.nn import functional as F

from runtime.families.backbone import Weight
from runtime.families.base import Family
from runtime.training.model import PolicyModel

_ATTENTION, _MLP = "decoder.layers.{attention}.", "decoder.layers.{mlp}."
_QKV, _GATE_UP = ("query", "key", "value"), ("gate", "up")
# For each role: its parameter, and the axis along which the tensor ranks split it.
_PLACES: dict[str, tuple[str, int | None]] = {
    "prompt_embedding": ("prompt_embedding.weight", 0),
    "action_embedding": ("embedding.word_embeddings.weight", 0),
    "attention_norm": (_ATTENTION + "input_layernorm.weight", None),
    **dict.fromkeys(_QKV, (_ATTENTION + "self_attention.linear_qkv.weight", 0)),
    "query_norm": (_ATTENTION + "self_attention.q_layernorm.weight", None),
    "key_norm": (_ATTENTION + "self_attention.k_layernorm.weight", None),
    "out": (_ATTENTION + "self_attention.linear_proj.weight", 1),
    "mlp_norm": (_MLP + "pre_mlp_layernorm.weight", None),
    **dict.fromkeys(_GATE_UP, (_MLP + "mlp.linear_fc1.weight", 0)),
    "down": (_MLP + "mlp.linear_fc2.weight", 1),
    "router": (_MLP + "mlp.router", None),
    **dict.fromkeys(("expert_gate", "expert_up"), (_MLP + "mlp.gate_up", None)),
    "expert_down": (_MLP + "mlp.down", None),
    "final_norm": ("decoder.final_norm.weight", None),
    "head": ("output_layer.weight", 0),
}


@dataclass(frozen=True, eq=False)
class Part:
    """A block of a checkpoint tensor, stored in a parameter as evenly spaced runs of rows."""

    weight: Weight
    parameter: Tensor
    shape: tuple[int, int, int]
    """Runs, rows in a run, and columns."""
    start: int = 0
    spacing: int = 0
    """Like `start`, in elements of the parameter."""
    corner: tuple[int, int] = (0, 0)
    """The block's first row and column in `weight.matrix`."""
    is_copy: bool = False
    """Whether another tensor rank or stage holds the same block, and answers for it."""

    @property
    def block(self) -> tuple[slice, slice]:
        (row, column), (runs, rows, columns) = self.corner, self.shape
        return slice(row, row + runs * rows), slice(column, column + columns)

    def within(self, tensor: Tensor) -> Tensor:
        """A view of this part in the parameter, or in its gradient."""
        strides = (self.spacing, self.shape[2], 1)
        return tensor.detach().as_strided(self.shape, strides, tensor.storage_offset() + self.start)


class Shards:
    def __init__(self, model: PolicyModel, family: Family) -> None:
        self._model, self._family = model, family
        self._tensor, self._pipeline = model.tp_group, model.pp_group
        self._experts = parallel_state.get_expert_model_parallel_group()
        self._layers: int = family.backbone.layers // self._pipeline.size()
        self._held_experts = family.backbone.experts // self._experts.size()
        self.parts = {part.weight.name: part for part in self._find_parts()}

    def load(self, source: Callable[[Weight], Tensor]) -> None:
        """Reads only the tensors that this rank has a part of."""
        for parameter in self._model.parameters():
            parameter.detach().zero_()  # The vocabulary's padding belongs to no part.
        for part in self.parts.values():
            block = source(part.weight).view(part.weight.matrix)[part.block]
            part.within(part.parameter).copy_(block.reshape(part.shape))

    def gather(self, value: Callable[[Part], Tensor]) -> Iterator[tuple[str, Tensor]]:
        """Yields each tensor whole, on every rank, from the `value` of each of its parts."""
        like = next(iter(self.parts.values())).parameter
        for weight in self._family.weights:
            stage = self._stage(weight)
            is_here = stage == self._pipeline.rank()
            if is_here and (part := self.parts.get(weight.name)):
                whole = self._join(weight, value(part).flatten(0, 1)).reshape(weight.shape)
            else:
                whole = like.new_empty(weight.shape)
            if is_here and weight.expert is not None:
                whole = _broadcast(whole, self._experts, weight.expert // self._held_experts)
            yield weight.name, _broadcast(whole, self._pipeline, stage)

    def path(self, weight: Weight) -> str:
        """The name of the parameter, on the stage that holds it."""
        layer = (weight.layer or 0) % self._layers
        return _PLACES[weight.role][0].format(attention=2 * layer, mlp=2 * layer + 1)

    def _stage(self, weight: Weight) -> int:
        if weight.layer is not None:
            return weight.layer // self._layers
        return 0 if weight.role.endswith("embedding") else int(self._pipeline.size()) - 1

    def _find_parts(self) -> Iterator[Part]:
        model = self._model
        ties_head = model.post_process and model.share_embeddings_and_output_weights
        for weight in self._family.weights:
            if self._stage(weight) != self._pipeline.rank():
                if ties_head and weight.role == "action_embedding":
                    yield self._part(weight, model.output_layer.weight, is_copy=True)
            elif weight.expert is None:
                is_copy = _PLACES[weight.role][1] is None and self._tensor.rank() > 0
                yield self._part(weight, model.get_parameter(self.path(weight)), is_copy=is_copy)
            elif weight.expert // self._held_experts == self._experts.rank():
                stack, (rows, columns) = model.get_parameter(self.path(weight)), weight.matrix
                start = weight.expert % self._held_experts * stack.stride(0)
                start += rows * columns * (weight.role == "expert_up")
                yield Part(weight, stack, (1, rows, columns), start)

    def _part(self, weight: Weight, parameter: Tensor, *, is_copy: bool) -> Part:
        size, corner = list(weight.matrix), [0, 0]
        if (axis := _PLACES[weight.role][1]) is not None:
            share = -(-size[axis] // self._tensor.size())
            corner[axis] = share * self._tensor.rank()
            size[axis] = max(0, min(share, size[axis] - corner[axis]))
        (rows, columns), runs, first_row = size, 1, 0
        if weight.role in _QKV:
            # Rows go KV head by KV head: its query heads, its key, its value.
            shape = self._family.backbone
            runs, ratio = shape.kv_heads // self._tensor.size(), shape.heads // shape.kv_heads
            first_row = (0, ratio, ratio + 1)[_QKV.index(weight.role)] * shape.head_dim
        elif weight.role == "up":
            first_row = rows
        return Part(
            weight,
            parameter,
            (runs, rows // runs, columns),
            start=first_row * columns,
            spacing=parameter.numel() // runs,
            corner=(corner[0], corner[1]),
            is_copy=is_copy,
        )

    def _join(self, weight: Weight, block: Tensor) -> Tensor:
        axis, ranks = _PLACES[weight.role][1], self._tensor.size()
        if axis is None or ranks == 1:
            return block
        padding = -(-weight.shape[0] // ranks) - len(block) if axis == 0 else 0
        block = F.pad(block, (0, 0, 0, padding)).contiguous()
        blocks = [torch.empty_like(block) for _ in range(ranks)]
        dist.all_gather(blocks, block, self._tensor)
        return torch.cat(blocks, dim=axis)[: weight.shape[0]]


def _broadcast(tensor: Tensor, group: dist.ProcessGroup, source: int) -> Tensor:
    if group.size() > 1:
        tensor = tensor.contiguous()
        dist.broadcast(tensor, group=group, group_src=source)
    return tensor
