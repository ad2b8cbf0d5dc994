"""The decoder-only transformer that token and codebook families share: its shape and tensors."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.errors import ModelError
from runtime.families.files import reading

_SHARED_EXPERT = "shared_expert_intermediate_size"


@dataclass(frozen=True)
class Weight:
    """One checkpoint tensor. Load, refit and export all follow a family's list of these."""

    name: str
    shape: tuple[int, ...]
    role: str
    """What it does, which tells the engine and the trainer where it goes."""
    layer: int | None = None
    expert: int | None = None

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape, in which a vector is one row."""
        return math.prod(self.shape[:-1]), self.shape[-1]


@dataclass(frozen=True)
class Backbone:
    layers: int
    hidden: int
    ffn: int
    """The width of the MLP, or of one expert."""
    heads: int
    kv_heads: int
    head_dim: int
    qk_norm: bool
    eps: float
    context: int
    vocabulary: int
    tied: bool
    frequencies: tuple[float, ...]
    """RoPE's angle per position, for each pair of a head's dimensions."""
    rotary_scale: float
    experts: int = 0
    experts_per_token: int = 0
    renormalise: bool = False
    """Whether the chosen experts' shares are scaled to add up to 1."""

    @classmethod
    def from_config(cls, given: Mapping[str, Any]) -> Self:
        """Reads a transformers config, and refuses any feature that would be silently ignored."""
        from transformers import AutoConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        kind = given.get("model_type")
        if kind not in ("llama", "qwen3", "qwen3_moe"):
            raise ModelError(f"a backbone of model_type '{kind}' is not supported")
        stated = {key: value for key, value in given.items() if value is not None}
        rope_keys = stated | stated.get("rope_parameters", {})
        if kind != "llama" and not rope_keys.get("rope_theta"):
            raise ModelError("config.json states no rope_theta, and a guess would be wrong")
        with reading(Path("config.json")):
            config = AutoConfig.for_model(**stated)
        rope = config.rope_parameters
        for key, value, supported in (
            ("hidden_act", config.hidden_act, ("silu",)),
            ("attention_bias", config.attention_bias, (False,)),
            ("mlp_bias", stated.get("mlp_bias", False), (False,)),
            ("use_sliding_window", stated.get("use_sliding_window", False), (False,)),
            ("mlp_only_layers", stated.get("mlp_only_layers", []), ([],)),
            ("decoder_sparse_step", stated.get("decoder_sparse_step", 1), (1,)),
            (_SHARED_EXPERT, stated.get(_SHARED_EXPERT, 0), (0,)),
            ("quantization_config", stated.get("quantization_config"), (None,)),
            ("partial_rotary_factor", rope_keys.get("partial_rotary_factor", 1), (1,)),
            ("rope_type", rope["rope_type"], ("default", "linear", "llama3", "yarn")),
        ):
            if value not in supported:
                raise ModelError(f"config.json has {key}={value!r}, which is not supported")
        head_dim = getattr(config, "head_dim", config.hidden_size // config.num_attention_heads)
        is_sparse = kind == "qwen3_moe"
        if is_sparse and (config.hidden_size % 8 or config.moe_intermediate_size % 8):
            raise ModelError(
                f"grouped GEMMs need multiples of 8, and config.json has hidden_size="
                f"{config.hidden_size} and moe_intermediate_size={config.moe_intermediate_size}"
            )
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, head_dim, 2) / head_dim
            frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            ffn=config.moe_intermediate_size if is_sparse else config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=head_dim,
            qk_norm=kind != "llama",
            eps=config.rms_norm_eps,
            context=config.max_position_embeddings,
            vocabulary=config.vocab_size,
            tied=config.tie_word_embeddings,
            frequencies=tuple(frequencies.tolist()),
            rotary_scale=scale,
            experts=config.num_experts if is_sparse else 0,
            experts_per_token=config.num_experts_per_tok if is_sparse else 0,
            renormalise=is_sparse and config.norm_topk_prob,
        )

    def weights(self, prefix: str) -> Iterator[Weight]:
        """The layers' tensors and the final norm, under transformers' names."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        table: dict[str, tuple[str, tuple[int, ...]]] = {
            "attention_norm": ("input_layernorm", (self.hidden,)),
            "query": ("self_attn.q_proj", (queries, self.hidden)),
            "key": ("self_attn.k_proj", (keys, self.hidden)),
            "value": ("self_attn.v_proj", (keys, self.hidden)),
            "out": ("self_attn.o_proj", (self.hidden, queries)),
            "mlp_norm": ("post_attention_layernorm", (self.hidden,)),
        }
        mlp = {
            "gate": (self.ffn, self.hidden),
            "up": (self.ffn, self.hidden),
            "down": (self.hidden, self.ffn),
        }
        if self.experts:
            table["router"] = ("mlp.gate", (self.experts, self.hidden))
        else:
            table |= {role: (f"mlp.{role}_proj", shape) for role, shape in mlp.items()}
        if self.qk_norm:
            table["query_norm"] = ("self_attn.q_norm", (self.head_dim,))
            table["key_norm"] = ("self_attn.k_norm", (self.head_dim,))
        for layer in range(self.layers):
            for role, (module, shape) in table.items():
                yield Weight(f"{prefix}layers.{layer}.{module}.weight", shape, role, layer)
            for expert, (role, shape) in product(range(self.experts), mlp.items()):
                name = f"{prefix}layers.{layer}.mlp.experts.{expert}.{role}_proj.weight"
                yield Weight(name, shape, f"expert_{role}", layer, expert)
        yield Weight(f"{prefix}norm.weight", (self.hidden,), "final_norm")


class Rotary:
    """RoPE for tokens at any positions, computed in fp32."""

    def __init__(self, backbone: Backbone, device: torch.device) -> None:
        self._frequencies = torch.tensor(backbone.frequencies, device=device)
        self._scale = backbone.rotary_scale

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Returns cosines and sines, [tokens, 1, head_dim / 2]."""
        angles = positions[:, None, None] * self._frequencies
        return angles.cos() * self._scale, angles.sin() * self._scale


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Returns the weight's dtype.

    The residual stream that it reads is fp32, in engine and trainer alike. In bfloat16 its rounding
    would be the largest part of the gap between them.
    """
    return F.rms_norm(x.float(), weight.shape, weight.float(), eps).to(weight.dtype)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates [tokens, heads, head_dim], pairing each dimension with the one half a head on."""
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)
