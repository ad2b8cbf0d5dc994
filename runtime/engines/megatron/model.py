"""The trainer's model, in the form that megatron-core's dynamic engine calls."""

from typing import Any

import torch
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor

from runtime.families.base import Family
from runtime.products import fp32_logits
from runtime.training.model import PolicyModel
from runtime.training.shards import Shards


class ServedModel(PolicyModel):
    def __init__(self, family: Family, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(family, device, dtype)
        self.requires_grad_(False).eval()
        shape = family.backbone
        frequencies = torch.tensor(shape.frequencies, device=device).repeat(2)
        self._angles = torch.arange(shape.context, device=device).view(-1, 1, 1, 1) * frequencies
        attentions = (layer for layer in self.modules() if isinstance(layer, SelfAttention))
        for number, attention in enumerate(attentions, 1):
            # It numbers its cache by this, and would keep one for each MLP too.
            attention.layer_number = number
            attention._yarn_concentration_factor = shape.rotary_scale
        self.tensors = {}
        """By checkpoint name. The rows of a query, key or value matrix lie in runs."""
        for name, part in Shards(self, family).parts.items():
            held = part.within(part.parameter)
            self.tensors[name] = held.view(part.weight.shape) if len(held) == 1 else held

    def forward(self, tokens: Tensor, *_: Any, inference_context: Any, **__: Any) -> Tensor:  # type: ignore[override]
        """From [1, tokens] to each request's next logits, [1, requests, choices]."""
        inputs = self.embedding.word_embeddings(tokens.T).float()
        hidden = self.decoder(
            inputs, None, inference_context=inference_context, rotary_pos_emb=self._angles
        )
        last = inference_context.last_token_logits(hidden.transpose(0, 1))
        return fp32_logits(last, self.head_weight)[None]
