"""The decoder-only transformer that token and codebook families share: its shape and tensors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from runtime.errors import ModelError


@dataclass(frozen=True)
class Weight:
    """One checkpoint tensor. Load, refit and export all follow a family's list of these."""

    name: str
    shape: tuple[int, ...]
    role: str
    """What it does, which tells the engine and the trainer where it goes."""
    layer: int | None = None


@dataclass(frozen=True)
class Backbone:
    layers: int
    hidden: int
    ffn: int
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

    @classmethod
    def from_config(cls, given: Mapping[str, Any]) -> Self:
        """Reads a transformers config, and refuses any feature that would be silently ignored."""
        from transformers import AutoConfig
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        kind = given.get("model_type")
        if kind not in ("llama", "qwen3"):
            raise ModelError(f"a backbone of model_type '{kind}' is not supported")
        stated = {key: value for key, value in given.items() if value is not None}
        rope_keys = stated | stated.get("rope_parameters", {})
        if kind != "llama" and not rope_keys.get("rope_theta"):
            raise ModelError("config.json states no rope_theta, and a guess would be wrong")
        config = AutoConfig.for_model(**stated)
        rope = config.rope_parameters
        for key, value, supported in (
            ("hidden_act", config.hidden_act, ("silu",)),
            ("attention_bias", config.attention_bias, (False,)),
            ("mlp_bias", stated.get("mlp_bias", False), (False,)),
            ("use_sliding_window", stated.get("use_sliding_window", False), (False,)),
            ("quantization_config", stated.get("quantization_config"), (None,)),
            ("partial_rotary_factor", rope_keys.get("partial_rotary_factor", 1), (1,)),
            ("rope_type", rope["rope_type"], ("default", "linear", "llama3", "yarn")),
        ):
            if value not in supported:
                raise ModelError(f"config.json has {key}={value!r}, which is not supported")
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, config.head_dim, 2) / config.head_dim
            frequencies, scale = 1 / rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
        return cls(
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            ffn=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_dim=config.head_dim,
            qk_norm=kind == "qwen3",
            eps=config.rms_norm_eps,
            context=config.max_position_embeddings,
            vocabulary=config.vocab_size,
            tied=config.tie_word_embeddings,
            frequencies=tuple(frequencies.tolist()),
            rotary_scale=scale,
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
            "gate": ("mlp.gate_proj", (self.ffn, self.hidden)),
            "up": ("mlp.up_proj", (self.ffn, self.hidden)),
            "down": ("mlp.down_proj", (self.hidden, self.ffn)),
        }
        if self.qk_norm:
            table["query_norm"] = ("self_attn.q_norm", (self.head_dim,))
            table["key_norm"] = ("self_attn.k_norm", (self.head_dim,))
        for layer in range(self.layers):
            for role, (module, shape) in table.items():
                yield Weight(f"{prefix}layers.{layer}.{module}.weight", shape, role, layer)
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


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates [tokens, heads, head_dim], pairing each dimension with the one half a head on."""
    low, high = heads.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(heads.dtype)
