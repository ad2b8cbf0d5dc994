"""Qwen-Image. A latent is a row for each 2 x 2 patch."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runtime.config.flow import FlowSettings
from runtime.families.flow import base
from runtime.families.flow.base import LATENTS, Streams, Text, for_batch
from runtime.families.flow.loading import diffusers_class
from runtime.models import load_whole
from runtime.trajectory import Output

_MOST_PROMPT_TOKENS = 512


class QwenImage(base.FlowFamily):
    adapted = base.JOINT_ATTENTION

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._patch = 2 << len(self.config_of("vae")["temperal_downsample"])

    def check(self, flow: FlowSettings) -> None:
        base.check_image_size(flow, self._patch)
        self.check_scheduler()

    def shapes(self, flow: FlowSettings) -> dict[str, tuple[int, ...]]:
        rows, columns = self._grid(flow)
        return {LATENTS: (rows * columns, self.config["in_channels"])}

    def sigmas(self, flow: FlowSettings, steps: int) -> dict[str, Tensor]:
        config = self.config_of("scheduler")
        scheduler = diffusers_class(config).from_config(config)
        # The larger the image, the longer the schedule stays near pure noise.
        c = scheduler.config
        slope = (c.max_shift - c.base_shift) / (c.max_image_seq_len - c.base_image_seq_len)
        shift = c.base_shift + slope * (self.tokens(flow) - c.base_image_seq_len)
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=shift)
        return {LATENTS: scheduler.sigmas}

    def predict(
        self, model: Any, flow: FlowSettings, x: Streams, sigma: Mapping[str, float], text: Text
    ) -> Streams:
        latents = x[LATENTS]
        output = model(
            hidden_states=latents.to(model.dtype),
            encoder_hidden_states=for_batch(text["tokens"], latents, model.dtype),
            timestep=latents.new_full((len(latents),), sigma[LATENTS]),
            img_shapes=[[(1, *self._grid(flow))]] * len(latents),
        )
        return {LATENTS: output.sample.float()}

    def guide(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        """Each patch keeps the length that it has without guidance."""
        guided = super().guide(positive, negative, scale)
        ratio: Tensor = positive.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
        return guided * ratio

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> base.Encoder:
        from transformers import Qwen2_5_VLForConditionalGeneration as Reader

        reader = load_whole(Reader, self.folder / "text_encoder", dtype=dtype)
        pipeline = diffusers_class({"_class_name": "QwenImagePipeline"}).from_pretrained(
            self.folder, text_encoder=reader, transformer=None, vae=None
        )
        pipeline.to(device)

        def encode(prompt: str) -> Text:
            tokens, _ = pipeline.encode_prompt(
                prompt, device, max_sequence_length=_MOST_PROMPT_TOKENS
            )
            return {"tokens": tokens[0]}

        return encode

    def word_encoder(self, prompt: str) -> Text:
        return {"tokens": base.word_vectors(prompt, self.config["joint_attention_dim"])}

    def decoder(self, load: base.Load, flow: FlowSettings) -> base.Decoder:
        vae, (rows, columns) = load("vae"), self._grid(flow)

        def decode(x: Streams) -> list[Output]:
            patches = x[LATENTS].unflatten(1, (rows, columns)).movedim(-1, 1)
            latents = base.denormalise(torch.pixel_shuffle(patches, 2)[:, :, None], vae)
            return base.to_images(vae.decode(latents.to(vae.dtype)).sample[:, :, 0])

        return decode

    def served_request(self, flow: FlowSettings) -> dict[str, Any]:
        return super().served_request(flow) | {"true_cfg_scale": flow.guidance}

    def served_text(self, condition: Mapping[str, Any]) -> Text:
        (padded,), lengths = condition["encoder_hidden_states"], condition.get("txt_seq_lens")
        return {"tokens": padded.reshape(-1, padded.shape[-1])[: lengths[0] if lengths else None]}

    def _grid(self, flow: FlowSettings) -> tuple[int, int]:
        return flow.height // self._patch, flow.width // self._patch
