"""Whisper's decoder over a batch of heard pieces, a token at a time.

The stock forward pass spends longer on its masks and caches than a GPU does on the layers.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention


class Decoding:
    def __init__(self, decoder: Any, encoded: Tensor, longest: int) -> None:
        """Takes transformers' decoder, the encoder's states, and the most tokens of a piece."""
        self._decoder, self._heads, self._length = decoder, decoder.layers[0].self_attn.num_heads, 0
        self._heard = [
            (self._by_heads(attention.k_proj(encoded)), self._by_heads(attention.v_proj(encoded)))
            for attention in (layer.encoder_attn for layer in decoder.layers)
        ]
        pieces, heads, _, width = self._heard[0][0].shape
        self._said = encoded.new_empty((len(decoder.layers), 2, pieces, heads, longest, width))

    def keep(self, pieces: Tensor) -> None:
        self._heard = [(keys[pieces], values[pieces]) for keys, values in self._heard]
        self._said = self._said[:, :, pieces]

    # cuDNN's attention would be planned anew for every length and number of pieces.
    @sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    def step(self, tokens: Tensor) -> Tensor:
        """From [pieces, tokens] to their states. Only the first call may take several tokens."""
        decoder, new = self._decoder, slice(self._length, self._length + tokens.shape[1])
        self._length = new.stop
        states = decoder.embed_tokens(tokens) + decoder.embed_positions.weight[new]
        layers = zip(decoder.layers, self._said, self._heard, strict=True)
        for layer, (keys, values), heard in layers:
            normed = layer.self_attn_layer_norm(states)
            keys[:, :, new] = self._by_heads(layer.self_attn.k_proj(normed))
            values[:, :, new] = self._by_heads(layer.self_attn.v_proj(normed))
            said = keys[:, :, : new.stop], values[:, :, : new.stop]
            states += self._attend(layer.self_attn, normed, *said, is_causal=not new.start)
            normed = layer.encoder_attn_layer_norm(states)
            states += self._attend(layer.encoder_attn, normed, *heard)
            states += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(states))))
        last: Tensor = decoder.layer_norm(states)
        return last

    def _attend(self, attention: Any, states: Tensor, *cache: Any, **options: Any) -> Any:
        queries = self._by_heads(attention.q_proj(states))
        attended = scaled_dot_product_attention(queries, *cache, **options)
        return attention.out_proj(attended.transpose(1, 2).flatten(2))

    def _by_heads(self, states: Tensor) -> Tensor:
        return torch.unflatten(states, 2, (self._heads, -1)).transpose(1, 2)
