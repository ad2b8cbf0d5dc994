"""The engine's forward pass: fused weights, a paged KV cache and no autograd."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.devices import fused
from runtime.engines.embedded.attention import Spans, attention, in_cache
from runtime.errors import SettingsError
from runtime.families.backbone import Backbone, Rotary, rms_norm, rotate
from runtime.families.base import Family
from runtime.families.experts import mix, run_experts
from runtime.products import fp32_logits, linear, product


@dataclass(frozen=True)
class _Layer:
    weights: dict[str, Tensor]
    """By role. `qkv` and `gate_up` are the fused matrices that five of them are views of."""
    keys: Tensor
    values: Tensor


def cache_bytes_per_token(backbone: Backbone, dtype: torch.dtype) -> int:
    return 2 * backbone.layers * backbone.kv_heads * backbone.head_dim * dtype.itemsize


class Decoder:
    """A refit copies into `tensors`, which keeps CUDA graphs valid. Call `arrive` first."""

    def __init__(
        self, family: Family, cached: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        shape = self._backbone = family.backbone
        self._choices = family.choices
        stack, mlp_roles = [], ["gate", "up", "down"]
        if shape.experts:
            _require_grouped_gemm(device, dtype)
            stack, mlp_roles = [shape.experts], [f"expert_{role}" for role in mlp_roles]

        self._held: list[Tensor] = []

        def new(*size: int) -> Tensor:
            self._held.append(torch.empty(size, device=device, dtype=dtype))
            return self._held[-1]

        def new_layer() -> _Layer:
            sizes = [n * shape.head_dim for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
            qkv, gate_up = new(sum(sizes), shape.hidden), new(*stack, 2 * shape.ffn, shape.hidden)
            down = new(*stack, shape.hidden, shape.ffn)
            weights = dict(zip(("query", "key", "value"), qkv.split(sizes), strict=True))
            weights |= zip(mlp_roles, [*gate_up.chunk(2, dim=-2), down], strict=True)
            cache = (cached, shape.kv_heads, shape.head_dim)
            return _Layer(weights | {"qkv": qkv, "gate_up": gate_up}, new(*cache), new(*cache))

        self._layers: list[_Layer] = []
        self._outer: dict[str, Tensor] = {}
        self.tensors: dict[str, Tensor] = {}
        for weight in sorted(family.weights, key=lambda w: -1 if w.layer is None else w.layer):
            if weight.layer == len(self._layers):
                self.leave()  # So that all of it is never on a GPU that the trainer may be filling.
                self._layers.append(new_layer())
            owner = self._outer if weight.layer is None else self._layers[-1].weights
            if weight.role not in owner:
                owner[weight.role] = new(*weight.shape)
            held = owner[weight.role]
            self.tensors[weight.name] = held if weight.expert is None else held[weight.expert]
        for role in ("prompt_embedding", "head"):
            self._outer.setdefault(role, self._outer["action_embedding"])
        self._cell_offsets = torch.arange(family.cells, device=device) * family.choices
        self._rotary = Rotary(shape, device)
        self.leave()

    def leave(self) -> None:
        """Frees the weights and the cache. Their tensors and views stay, with no memory."""
        for tensor in self._held:
            tensor.untyped_storage().resize_(0)

    def arrive(self) -> None:
        for tensor in self._held:
            tensor.untyped_storage().resize_(tensor.nbytes)
            tensor.zero_()

    def embed_prompt(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self._outer["prompt_embedding"])

    def embed_actions(self, actions: Tensor) -> Tensor:
        return F.embedding(actions + self._cell_offsets, self._outer["action_embedding"]).sum(dim=1)

    def forward(self, inputs: Tensor, spans: Spans) -> Tensor:
        """Caches each row's keys and values at the end of its own span; returns hidden states."""
        eps = self._backbone.eps
        slots, cos, sin = _places(spans.starts, spans.lengths, spans.pages, self._rotary)
        attend = attention(spans)
        parts = 1 if self._backbone.experts else _parts_of(self._layers[0].weights["down"])
        stream, update = inputs.float(), inputs.new_zeros(parts, *inputs.shape).transpose(0, 1)
        for layer in self._layers:
            stream, queries = _before_attention(stream, update, cos, sin, slots, layer, eps)
            attended = attend(queries, layer.keys, layer.values)
            stream, update = _after_attention(stream, attended, layer.weights, eps)
            if self._backbone.experts:
                run = partial(run_experts, layer.weights["gate_up"], layer.weights["expert_down"])
                update = mix(update, layer.weights["router"], self._backbone, run)[:, None]
        return _added(stream, update)

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns [rows, cells, choices] in fp32."""
        normed = rms_norm(hidden, self._outer["final_norm"], self._backbone.eps)
        return fp32_logits(normed, self._outer["head"]).view(len(hidden), -1, self._choices)


def _require_grouped_gemm(device: torch.device, dtype: torch.dtype) -> None:
    """torch's other grouped GEMMs sync with the host, which a CUDA graph cannot do."""
    if device.type == "cuda" and (
        dtype != torch.bfloat16 or torch.cuda.get_device_capability(device)[0] not in (9, 10)
    ):
        raise SettingsError(
            "the embedded engine runs experts only with model.dtype=bfloat16 on GPUs of compute "
            f"capability 9 or 10 (H100, B200), not {dtype} on {torch.cuda.get_device_name(device)}"
        )


@fused(0, 1)
def _places(
    starts: Tensor, lengths: Tensor, pages: Tensor, rotary: Rotary
) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's place in the cache, and its rotation."""
    return in_cache(pages, starts[:, 1] + lengths[:, 1] - 1), *rotary(lengths.sum(dim=1) - 1)


@fused(0, 1, 2, 3, 4, combine=True)
def _before_attention(
    stream: Tensor,
    update: Tensor,
    cos: Tensor,
    sin: Tensor,
    slots: Tensor,
    layer: _Layer,
    eps: float,
) -> tuple[Tensor, Tensor]:
    weights, (_, kv_heads, dim) = layer.weights, layer.keys.shape
    stream = _added(stream, update)
    heads = linear(rms_norm(stream, weights["attention_norm"], eps), weights["qkv"])
    heads = heads.unflatten(1, (-1, dim))
    queries, keys, values = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
    if "query_norm" in weights:
        queries = rms_norm(queries, weights["query_norm"], eps)
        keys = rms_norm(keys, weights["key_norm"], eps)
    layer.keys[slots] = rotate(keys, cos, sin)
    layer.values[slots] = values
    return stream, rotate(queries, cos, sin)


@fused(0, 1)
def _after_attention(
    stream: Tensor, attended: Tensor, weights: dict[str, Tensor], eps: float
) -> tuple[Tensor, Tensor]:
    """Returns the stream, and the MLP's output in parts or else the experts' input."""
    stream = stream + linear(attended, weights["out"])
    normed = rms_norm(stream, weights["mlp_norm"], eps)
    if "router" in weights:
        return stream, normed
    gate, up = product(normed, weights["gate_up"], any_strides=True).chunk(2, dim=1)
    inner, down = F.silu(gate) * up, weights["down"]
    if (parts := _parts_of(down)) == 1:
        return stream, linear(inner, down)[:, None]
    by_part = inner.unflatten(1, (parts, -1)).transpose(0, 1)
    return stream, torch.bmm(by_part, down.unflatten(1, (parts, -1)).permute(1, 2, 0)).transpose(
        0, 1
    )


def _parts_of(down: Tensor) -> int:
    """That product has too few outputs to fill a GPU, so its long sum is taken in halves."""
    return 2 if down.is_cuda and down.shape[1] % 16 == 0 else 1


def _added(stream: Tensor, parts: Tensor) -> Tensor:
    return sum(parts.unbind(dim=1), stream)
