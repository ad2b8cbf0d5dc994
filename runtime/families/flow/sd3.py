"""Stable Diffusion 3 and 3.5. In a pipeline with no VAE, the latents are the pixels."""

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from runtime.config.flow import FlowSettings
from runtime.errors import ModelError, SettingsError
from runtime.families.flow import base
from runtime.families.flow.base import LATENTS, Streams, Text, for_batch
from runtime.families.flow.loading import diffusers_class
from runtime.models import load_whole
from runtime.trajectory import Output


class StableDiffusion3(base.FlowFamily):
    known_parts = (
        *base.FlowFamily.known_parts,
        *("text_encoder_2", "text_encoder_3", "tokenizer_2", "tokenizer_3"),
    )
    gains_from_compiling = True
    adapted = base.JOINT_ATTENTION

    def check(self, flow: FlowSettings) -> None:
        patch = self._scale() * self.config["patch_size"]
        base.check_image_size(flow, patch)
        if max(flow.height, flow.width) > (largest := patch * self.config["pos_embed_max_size"]):
            raise SettingsError(f"flow.height and flow.width are at most {largest} for this model")
        self.check_scheduler()
        if self.config_of("scheduler").get("use_dynamic_shifting"):
            raise ModelError(f"{self.folder}: SD3 with use_dynamic_shifting is not supported")

    def shapes(self, flow: FlowSettings) -> dict[str, tuple[int, ...]]:
        scale = self._scale()
        return {LATENTS: (self.config["in_channels"], flow.height // scale, flow.width // scale)}

    def tokens(self, flow: FlowSettings) -> int:
        return int(math.prod(self.shapes(flow)[LATENTS][1:]) // self.config["patch_size"] ** 2)

    def sigmas(self, flow: FlowSettings, steps: int) -> dict[str, Tensor]:
        config = self.config_of("scheduler")
        scheduler = diffusers_class(config).from_config(config)
        scheduler.set_timesteps(steps)
        return {LATENTS: scheduler.sigmas}

    def predict(
        self, model: Any, flow: FlowSettings, x: Streams, sigma: Mapping[str, float], text: Text
    ) -> Streams:
        return self.predict_each(model, flow, x, sigma, [text])[0]

    def predict_each(
        self,
        model: Any,
        flow: FlowSettings,
        x: Streams,
        sigma: Mapping[str, float],
        texts: Sequence[Text],
    ) -> list[Streams]:
        """Its text encoders pad to one length, so that all texts can go in one batch."""
        # Sharded ranks must make equally many passes, whatever their texts.
        if len(texts) > 1 and (flow.shard or len({text["tokens"].shape for text in texts}) > 1):
            return super().predict_each(model, flow, x, sigma, texts)
        tokens, pooled = (
            torch.cat([for_batch(text[key], x[LATENTS], model.dtype) for text in texts])
            for key in ("tokens", "pooled")
        )
        output = model(
            hidden_states=torch.cat([x[LATENTS].to(model.dtype)] * len(texts)),
            encoder_hidden_states=tokens,
            pooled_projections=pooled,
            timestep=x[LATENTS].new_full((len(tokens),), 1000 * sigma[LATENTS]),
        )
        return [{LATENTS: flows} for flows in output.sample.float().chunk(len(texts))]

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> base.Encoder:
        from transformers import CLIPTextModelWithProjection, T5EncoderModel

        kinds = {"text_encoder_3": T5EncoderModel}
        readers = {
            part: load_whole(
                kinds.get(part, CLIPTextModelWithProjection), self.folder / part, dtype=dtype
            )
            for part in self.parts
            if part.startswith("text_encoder")
        }
        absent = dict.fromkeys({*self.known_parts} - {*self.parts} | {"transformer", "vae"})
        pipeline = diffusers_class({"_class_name": "StableDiffusion3Pipeline"}).from_pretrained(
            self.folder, **readers, **absent
        )
        pipeline.to(device)
        # Without T5, diffusers reads the width of its zeros from the absent transformer.
        vars(pipeline)["transformer"] = SimpleNamespace(config=SimpleNamespace(**self.config))

        def encode(prompt: str) -> Text:
            tokens, _, pooled, _ = pipeline.encode_prompt(
                prompt, None, None, device, do_classifier_free_guidance=False
            )
            return {"tokens": tokens[0], "pooled": pooled[0]}

        return encode

    def word_encoder(self, prompt: str) -> Text:
        return {
            "tokens": base.word_vectors(prompt, self.config["joint_attention_dim"]),
            "pooled": base.word_vectors(prompt, self.config["pooled_projection_dim"]).mean(dim=0),
        }

    def decoder(self, load: base.Load, flow: FlowSettings) -> base.Decoder:
        if "vae" not in self.parts:
            return lambda x: base.to_images(x[LATENTS])
        vae = load("vae")

        def decode(x: Streams) -> list[Output]:
            latents = x[LATENTS] / vae.config.scaling_factor + vae.config.shift_factor
            return base.to_images(vae.decode(latents.to(vae.dtype)).sample)

        return decode

    def served_text(self, condition: Mapping[str, Any]) -> Text:
        return super().served_text(condition) | {
            "pooled": condition["pooled_projections"].flatten()
        }

    def _scale(self) -> int:
        levels = len(self.config_of("vae")["block_out_channels"]) if "vae" in self.parts else 1
        return 1 << (levels - 1)
