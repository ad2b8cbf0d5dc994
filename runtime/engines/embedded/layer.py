"""The steps of a decoder layer around its attention, in torch. `layer_kernels` has a GPU's.

A product comes as [parts, rows, outputs], and whichever step reads it adds the parts up.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.families.backbone import rms_norm, rotate
from runtime.products import product


@dataclass(frozen=True)
class Layer:
    weights: dict[str, Tensor]
    """By role. `qkv` and `gate_up` are the fused matrices that five of them are views of."""
    keys: Tensor
    values: Tensor


def project(rows: Tensor, weight: Tensor) -> Tensor:
    return product(rows, weight, any_strides=True)[None]


def add_and_norm(stream: Tensor, update: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds to the fp32 `stream` in place."""
    return rms_norm(stream.add_(update[0]), weight, eps)


def cache(qkv: Tensor, layer: Layer, slots: Tensor, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    """Stores the keys and values, and returns the queries."""
    weights, (_, kv_heads, dim) = layer.weights, layer.keys.shape
    heads = qkv[0].contiguous().unflatten(1, (-1, dim))
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if "query_norm" in weights:
        queries = rms_norm(queries, weights["query_norm"], eps)
        keys = rms_norm(keys, weights["key_norm"], eps)
    layer.keys[slots] = rotate(keys, cos, sin)
    layer.values[slots] = values
    return rotate(queries, cos, sin)


def gate(gate_up: Tensor, dtype: torch.dtype) -> Tensor:
    gates, ups = gate_up[0].chunk(2, dim=1)
    return (F.silu(gates) * ups).to(dtype)
