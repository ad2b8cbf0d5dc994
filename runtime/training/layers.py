"""The layer spec: what Megatron's own needs TransformerEngine for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
)
from torch import Tensor

from runtime.devices import fused
from runtime.families.backbone import Backbone, rms_norm
from runtime.products import linear
from runtime.training.attention import TreeAttention
from runtime.training.experts import Experts


class Norm(torch.nn.RMSNorm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        # Each tensor rank sees other tokens or heads, so Megatron must sum their gradients.
        vars(self.weight)["sequence_parallel"] = True

    def forward(self, x: Tensor) -> Tensor:
        return _rms_norm(x, self.weight, self.eps or 0.0)


_rms_norm = fused(0)(rms_norm)


class _Adaptable:
    """A linear layer whose weight may be computed from the stored one."""

    adapted: Callable[[], Tensor] | None = None

    def _forward_impl(self, input: Tensor, weight: Tensor, **options: Any) -> Any:
        weight = self.adapted() if self.adapted else weight
        if parallel_state.get_tensor_model_parallel_world_size() == 1:
            return linear(input, weight)
        return super()._forward_impl(input, weight, **options)  # type: ignore[misc]


class _ByRows(_Adaptable, ColumnParallelLinear):  # type: ignore[misc]
    pass


class _ByColumns(_Adaptable, RowParallelLinear):  # type: ignore[misc]
    pass


def _add_residual(training: bool, is_fused: bool) -> Any:
    """Megatron's bias-dropout-add, for layers with neither."""
    return lambda output, residual, dropout: residual + output[0]


def stack_spec(shape: Backbone, device: torch.device) -> ModuleSpec:
    attention = SelfAttentionSubmodules(
        linear_qkv=_ByRows,
        core_attention=TreeAttention,
        linear_proj=_ByColumns,
        q_layernorm=Norm if shape.qk_norm else None,
        k_layernorm=Norm if shape.qk_norm else None,
    )
    attention_layer = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=ModuleSpec(
            SelfAttention, params={"attn_mask_type": AttnMaskType.arbitrary}, submodules=attention
        ),
        self_attn_bda=_add_residual,
    )
    dense = partial(
        MLP.as_mlp_submodule, submodules=MLPSubmodules(linear_fc1=_ByRows, linear_fc2=_ByColumns)
    )
    mlp_layer = TransformerLayerSubmodules(
        pre_mlp_layernorm=Norm,
        mlp=partial(Experts, shape, device) if shape.experts else dense,
        mlp_bda=_add_residual,
    )
    layers = HybridStackSubmodules(
        attention_layer=ModuleSpec(TransformerLayer, submodules=attention_layer),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp_layer),
        final_norm=Norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)
