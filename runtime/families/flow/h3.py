"""MiniMax H3, from text to video with sound.

Text, audio and video rows form one sequence, with no padding. Only the video takes noisy steps,
but it attends to the audio, so a step can be scored only with the audio that it was sampled with.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime.audio import Audio
from runtime.config.flow import FlowSettings
from runtime.errors import SettingsError
from runtime.families.flow import base
from runtime.families.flow.base import LATENTS, Streams, Text, for_batch
from runtime.models import load_whole
from runtime.pictures import Video
from runtime.trajectory import Output

AUDIO = "audio"
_FPS, _STEREO, _TEXT_LAYER, _SHORTEST_SERVED = 24, 2, 50, 4
_PATCH, _PATCH_PIXELS, _MOST_PIXELS = (1, 2, 2), 32, 768 * 1344
# The video VAE turns 5n + 2 latent frames into 17n + 5 frames.
_CHUNK = 17, 5
_VIDEO_TAG, _TEXT_TAG, _AUDIO_TAG = range(3)
_PIXEL_MEAN, _PIXEL_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Geometry(NamedTuple):
    """In patches of the latent video, and in latents of one audio channel."""

    frames: int
    rows: int
    columns: int
    audio: int


def geometry(flow: FlowSettings) -> Geometry:
    from diffusers.modular_pipelines.minimax_h3 import modular_pipeline as h3

    wide, high = map(int, flow.aspect_ratio.split(":"))
    height, width = h3.resolve_canvas_size(wide, high, _PATCH_PIXELS, flow.short_edge, _MOST_PIXELS)
    frames = h3.align_num_frames(round(flow.seconds * _FPS), *_CHUNK)
    return Geometry(
        h3.video_latent_num_frames(frames, *_CHUNK),
        height // _PATCH_PIXELS,
        width // _PATCH_PIXELS,
        h3.audio_latent_num_frames(frames),
    )


@functools.lru_cache(maxsize=16)
def layout(size: Geometry, text_rows: int, device: torch.device) -> dict[str, Tensor]:
    """The transformer's arguments that say which row is what, and where."""
    from diffusers.modular_pipelines.minimax_h3.before_denoise import MiniMaxH3PrepareLayoutStep

    built = MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.full((text_rows,), _TEXT_TAG),
        *(size.frames, 2 * size.rows, 2 * size.columns, size.audio),
        *(_PATCH, _STEREO, _AUDIO_TAG, _VIDEO_TAG),
    )
    names = "position_ids", "token_tags", "video_indices", "audio_indices", "text_indices"
    return {name: tensor.to(device) for name, tensor in zip(names, built[:5], strict=True)}


class MiniMaxH3(base.FlowFamily):
    makes = ("frames", "audio")
    known_parts = (*base.FlowFamily.known_parts, "audio_vae", "audio_scheduler")
    adapted = ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0", "ff.net.0.proj", "ff.net.2")
    sized_by = ("aspect_ratio", "short_edge", "seconds")

    def check(self, flow: FlowSettings) -> None:
        if flow.guidance != 1:
            raise SettingsError(f"flow.guidance={flow.guidance}: H3 is distilled, so set it to 1")
        if flow.transition == "sde" and flow.window[0] == 0:
            raise SettingsError(
                "flow.window starts at step 0, where H3's sde step is singular. Start it at 1, or "
                "set flow.transition=cps."
            )

    def shapes(self, flow: FlowSettings) -> dict[str, tuple[int, ...]]:
        size = geometry(flow)
        return {
            LATENTS: (size.frames * size.rows * size.columns, 4 * self.config["in_channels"]),
            AUDIO: (_STEREO * size.audio, self.config["audio_in_channels"]),
        }

    def sigmas(self, flow: FlowSettings, steps: int) -> dict[str, Tensor]:
        even = torch.linspace(1, 0, steps + 1)
        shifts = {
            LATENTS: self.config_of("scheduler")["shift"],
            AUDIO: self.config_of("audio_scheduler")["shift"],
        }
        return {name: k * even / (1 + (k - 1) * even) for name, k in shifts.items()}

    def predict(
        self, model: Any, flow: FlowSettings, x: Streams, sigma: Mapping[str, float], text: Text
    ) -> Streams:
        video = x[LATENTS]
        rows = layout(geometry(flow), len(text["tokens"]), video.device)
        output = model(
            hidden_states=video,
            audio_hidden_states=x[AUDIO],
            encoder_hidden_states=for_batch(text["tokens"], video, torch.float32),
            timestep=1 - video.new_tensor([sigma[LATENTS], sigma[AUDIO]]),
            timestep_indices=(rows["token_tags"] == _AUDIO_TAG).long(),
            **rows,
        )
        # H3 predicts the way towards the data.
        return {LATENTS: -output.sample.float(), AUDIO: -output.audio_sample.float()}

    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> base.Encoder:
        from transformers import AutoModel, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.folder / "tokenizer")
        model = load_whole(AutoModel, self.folder / "text_encoder", dtype=dtype).language_model
        # The last hidden state is normalised, so one layer more than is needed stays.
        del model.layers[_TEXT_LAYER + 1 :]
        model.to(device)

        def encode(prompt: str) -> Text:
            ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)], device=device)
            states = model(input_ids=ids, use_cache=False, output_hidden_states=True).hidden_states
            return {"tokens": states[_TEXT_LAYER][0]}

        return encode

    def word_encoder(self, prompt: str) -> Text:
        return {"tokens": base.word_vectors(prompt, self.config["text_dim"])}

    def decoder(self, load: base.Load, flow: FlowSettings) -> base.Decoder:
        vae, audio_vae, size = load("vae"), load("audio_vae"), geometry(flow)
        rate = audio_vae.config.sampling_rate

        def decode(x: Streams) -> list[Output]:
            patches = x[LATENTS].unflatten(1, size[:3]).movedim(-1, 2)
            latents = base.denormalise(torch.pixel_shuffle(patches, 2).transpose(1, 2), vae)
            video = vae.decode(latents, return_dict=False)[0].float().movedim(1, -1)
            clips = base.to_pixels(
                video * video.new_tensor(_PIXEL_STD) + video.new_tensor(_PIXEL_MEAN)
            )
            channels = x[AUDIO].unflatten(1, (_STEREO, -1)).flatten(0, 1).transpose(1, 2)
            sound = audio_vae.decode(base.denormalise(channels, audio_vae), return_dict=False)[0]
            tracks = sound.float().reshape(len(clips), _STEREO, -1).clamp(-1, 1).cpu().numpy()
            return [
                Output(
                    audio=Audio.from_waveform(stereo.mean(axis=0), rate),
                    video=Video.from_frames(frames, _FPS, (stereo, rate)),
                )
                for frames, stereo in zip(clips, tracks, strict=True)
            ]

        return decode

    def served_request(self, flow: FlowSettings) -> dict[str, Any]:
        if flow.seconds < _SHORTEST_SERVED:
            raise SettingsError(
                f"flow.seconds={flow.seconds}: sglang-diffusion makes at least {_SHORTEST_SERVED}"
            )
        target = {
            "short_edge": flow.short_edge,
            "aspect_ratio": flow.aspect_ratio,
            "duration_seconds": flow.seconds,
        }
        shifts = {
            "flow_shift": self.config_of("scheduler")["shift"],
            "audio_flow_shift": self.config_of("audio_scheduler")["shift"],
        }
        own = {"task": "t2va", "conditions": [], "target": target, **shifts}
        return {"extra_sampling_params": own}

    def served_output(self, pixels: Tensor) -> Output:
        return Output(video=Video.from_frames(base.to_pixels(pixels.movedim(0, -1)), _FPS))

    def served_adapter(self, adapter: dict[str, Tensor]) -> dict[str, Tensor]:
        """A feed-forward layer's rows are (value, gate) in diffusers, and (gate, value) there."""
        return {
            name: factor.roll(len(factor) // 2, 0) if ".ff.net.0.proj.lora_B." in name else factor
            for name, factor in adapter.items()
        }

    def unreturned_noise(self, flow: FlowSettings, seed: int) -> Streams:
        stream = torch.Generator().manual_seed(seed)
        return {AUDIO: torch.randn(self.shapes(flow)[AUDIO], generator=stream)}
