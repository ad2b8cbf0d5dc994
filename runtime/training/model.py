"""A family's backbone as a megatron-core model that needs no TransformerEngine."""

from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core.models.hybrid.hybrid_block import HybridStack, HybridStackSubmodules
from megatron.core.models.hybrid.hybrid_model import HybridModel
from megatron.core.ssm.mlp_layer import MLPLayer
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
)
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.transformer_layer import (
    TransformerLayer,
    TransformerLayerSubmodules,
)
from torch import Tensor
from torch.nn import functional as F

from runtime.families.backbone import Rotary, Weight
from runtime.families.base import Family
from runtime.training.attention import BLOCK, TreeAttention, TreeLayout
from runtime.training.head import cell_logprobs
from runtime.training.packing import Pack


class Norm(torch.nn.RMSNorm):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


def _add_residual(training: bool, fused: bool) -> Any:
    """Megatron's bias-dropout-add, for layers with neither."""
    return lambda output, residual, dropout: residual + output[0]


def _stack_spec(qk_norm: bool) -> ModuleSpec:
    attention = SelfAttentionSubmodules(
        linear_qkv=ColumnParallelLinear,
        core_attention=TreeAttention,
        linear_proj=RowParallelLinear,
        q_layernorm=Norm if qk_norm else None,
        k_layernorm=Norm if qk_norm else None,
    )
    attention_layer = TransformerLayerSubmodules(
        input_layernorm=Norm,
        self_attention=ModuleSpec(
            SelfAttention, params={"attn_mask_type": AttnMaskType.arbitrary}, submodules=attention
        ),
        self_attn_bda=_add_residual,
    )
    mlp = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    mlp_layer = TransformerLayerSubmodules(
        pre_mlp_layernorm=Norm,
        mlp=partial(MLP.as_mlp_submodule, submodules=mlp),
        mlp_bda=_add_residual,
    )
    layers = HybridStackSubmodules(
        attention_layer=ModuleSpec(TransformerLayer, submodules=attention_layer),
        mlp_layer=ModuleSpec(MLPLayer, submodules=mlp_layer),
        final_norm=Norm,
    )
    return ModuleSpec(HybridStack, submodules=layers)


class PolicyModel(HybridModel):  # type: ignore[misc]
    """Megatron's vocabulary is the actions'. It counts attention and MLP as a layer each."""

    def __init__(self, family: Family, device: torch.device, dtype: torch.dtype) -> None:
        shape, roles = family.backbone, {weight.role for weight in family.weights}
        config = TransformerConfig(
            num_layers=2 * shape.layers,
            hidden_size=shape.hidden,
            ffn_hidden_size=shape.ffn,
            num_attention_heads=shape.heads,
            num_query_groups=shape.kv_heads,
            kv_channels=shape.head_dim,
            qk_layernorm=shape.qk_norm,
            normalization="RMSNorm",
            layernorm_epsilon=shape.eps,
            gated_linear_unit=True,
            activation_func=F.silu,
            bias_activation_fusion=device.type == "cuda",
            add_bias_linear=False,
            hidden_dropout=0.0,
            attention_dropout=0.0,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            pipeline_dtype=dtype,
            perform_initialization=False,
            use_cpu_initialization=device.type == "cpu",
            calculate_per_token_loss=True,
        )
        super().__init__(
            config,
            _stack_spec(shape.qk_norm),
            vocab_size=family.cells * family.choices,
            max_sequence_length=shape.context,
            hybrid_layer_pattern="*-" * shape.layers,
            share_embeddings_and_output_weights="head" not in roles,
            position_embedding_type="none",
        )
        self.prompt_embedding = None
        if "prompt_embedding" in roles:
            self.prompt_embedding = VocabParallelEmbedding(
                shape.vocabulary, shape.hidden, init_method=config.init_method, config=config
            )
        self.to(device)
        self._shape, self._device = shape, device
        self._rotary = Rotary(shape, device)
        self._cell_offsets = torch.arange(family.cells, device=device) * family.choices

    def forward(self, pack: Pack[Any], temperature: float) -> Tensor:
        """Returns each step's log-probability: the fp32 sum over its trained cells."""
        tokens = len(pack.positions)
        # FlexAttention's tables are in whole blocks, and one block would be a shape of its own.
        padding = max(-tokens % BLOCK, 2 * BLOCK - tokens) if self._device.type == "cuda" else 0
        ends = np.append(pack.ends, tokens + 1 + np.arange(padding))
        rotary = self._rotary(self._upload(np.pad(pack.positions, (0, padding))))
        layout = TreeLayout(self._upload(ends).int(), pack.tree_sizes, *rotary)
        inputs = F.pad(self._embed(pack), (0, 0, 0, padding))
        hidden = self.decoder(inputs[:, None], layout)[:, 0]
        hidden = hidden.index_select(0, self._upload(pack.predictors))
        cells = cell_logprobs(hidden, self._head, self._upload(pack.targets), temperature)
        return cells.where(self._upload(pack.mask).bool(), 0).sum(dim=1)

    def part_of(self, weight: Weight, *, gradient: bool = False) -> Tensor:
        """A view of where a checkpoint tensor lives. Its elements are in the checkpoint's order."""
        path = _MODULES[weight.role]
        if weight.layer is not None:
            path = path.format(attention=2 * weight.layer, mlp=2 * weight.layer + 1)
        parameter = self.get_parameter(f"{path}.weight")
        whole: Tensor = parameter.main_grad if gradient else parameter.detach()
        if weight.role in _QKV:
            # Rows go KV head by KV head: its query heads, its key, its value.
            dim, ratio = self._shape.head_dim, self._shape.heads // self._shape.kv_heads
            groups = torch.unflatten(whole, 0, (-1, (ratio + 2) * dim))
            return torch.split(groups, [ratio * dim, dim, dim], dim=1)[_QKV.index(weight.role)]
        if weight.role in _GATE_UP:
            return whole.chunk(2)[_GATE_UP.index(weight.role)]
        return whole

    @property
    def _head(self) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        head: Tensor = (self.embedding.word_embeddings if tied else self.output_layer).weight
        return head

    def _embed(self, pack: Pack[Any]) -> Tensor:
        table = self.embedding.word_embeddings
        prompts = (self.prompt_embedding or table)(self._upload(pack.prompt_inputs))
        actions = table(self._upload(pack.action_inputs) + self._cell_offsets).sum(dim=1)
        order = np.argsort(~pack.is_prompt, kind="stable").argsort()
        return torch.cat([prompts, actions]).index_select(0, self._upload(order))

    def _upload(self, array: np.ndarray[Any, Any]) -> Tensor:
        return torch.from_numpy(array.astype(np.int64)).to(self._device, non_blocking=True)


_QKV = ("query", "key", "value")
_GATE_UP = ("gate", "up")
_MODULES = {
    "prompt_embedding": "prompt_embedding",
    "action_embedding": "embedding.word_embeddings",
    "attention_norm": "decoder.layers.{attention}.input_layernorm",
    **dict.fromkeys(_QKV, "decoder.layers.{attention}.self_attention.linear_qkv"),
    "query_norm": "decoder.layers.{attention}.self_attention.q_layernorm",
    "key_norm": "decoder.layers.{attention}.self_attention.k_layernorm",
    "out": "decoder.layers.{attention}.self_attention.linear_proj",
    "mlp_norm": "decoder.layers.{mlp}.pre_mlp_layernorm",
    **dict.fromkeys(_GATE_UP, "decoder.layers.{mlp}.mlp.linear_fc1"),
    "down": "decoder.layers.{mlp}.mlp.linear_fc2",
    "final_norm": "decoder.final_norm",
    "head": "output_layer",
}
