"""The engine's forward pass: fused weights, a paged KV cache and no autograd."""

from functools import partial
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional as F

from runtime.devices import fused
from runtime.engines.embedded import layer as torch_steps
from runtime.engines.embedded.attention import Spans, attention, in_cache
from runtime.engines.embedded.layer import Layer
from runtime.errors import SettingsError
from runtime.families.backbone import Backbone, Rotary
from runtime.families.base import Family
from runtime.families.experts import mix, run_experts
from runtime.products import fp32_logits


def cache_bytes_per_token(backbone: Backbone, dtype: torch.dtype) -> int:
    return 2 * backbone.layers * backbone.kv_heads * backbone.head_dim * dtype.itemsize


class Decoder:
    """A refit copies into `tensors`, which keeps CUDA graphs valid. Call `arrive` first."""

    def __init__(
        self, family: Family, cached: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        shape = self._backbone = family.backbone
        self._choices = family.choices
        self._steps = _layer_steps(device)
        stack, mlp_roles = [], ["gate", "up", "down"]
        if shape.experts:
            _require_grouped_gemm(device, dtype)
            stack, mlp_roles = [shape.experts], [f"expert_{role}" for role in mlp_roles]

        self._held: list[Tensor] = []

        def new(*size: int) -> Tensor:
            self._held.append(torch.empty(size, device=device, dtype=dtype))
            return self._held[-1]

        def new_layer() -> Layer:
            sizes = [n * shape.head_dim for n in (shape.heads, shape.kv_heads, shape.kv_heads)]
            qkv, gate_up = new(sum(sizes), shape.hidden), new(*stack, 2 * shape.ffn, shape.hidden)
            down = new(*stack, shape.hidden, shape.ffn)
            weights = dict(zip(("query", "key", "value"), qkv.split(sizes), strict=True))
            weights |= zip(mlp_roles, [*gate_up.chunk(2, dim=-2), down], strict=True)
            cache = (cached, shape.kv_heads, shape.head_dim)
            return Layer(weights | {"qkv": qkv, "gate_up": gate_up}, new(*cache), new(*cache))

        self._layers: list[Layer] = []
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
        shape, steps, eps = self._backbone, self._steps, self._backbone.eps
        slots, cos, sin = _places(spans.starts, spans.lengths, spans.pages, self._rotary)
        attend = attention(spans)
        stream, update = torch.zeros_like(inputs, dtype=torch.float32), inputs[None]
        for layer in self._layers:
            weights = layer.weights
            normed = steps.add_and_norm(stream, update, weights["attention_norm"], eps)
            queries = steps.cache(
                steps.project(normed, weights["qkv"]), layer, slots, cos, sin, eps
            )
            update = steps.project(attend(queries, layer.keys, layer.values), weights["out"])
            normed = steps.add_and_norm(stream, update, weights["mlp_norm"], eps)
            if shape.experts:
                run = partial(run_experts, weights["gate_up"], weights["expert_down"])
                update = mix(normed, weights["router"], shape, run)[None]
            else:
                inner = steps.gate(steps.project(normed, weights["gate_up"]), normed.dtype)
                update = steps.project(inner, weights["down"])
        hidden: Tensor = steps.add_and_norm(stream, update, self._outer["final_norm"], eps)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """Returns [rows, cells, choices] in fp32."""
        return fp32_logits(hidden, self._outer["head"]).view(len(hidden), -1, self._choices)


def _layer_steps(device: torch.device) -> ModuleType:
    if device.type == "cuda":
        from runtime.engines.embedded import layer_kernels

        return layer_kernels
    return torch_steps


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
