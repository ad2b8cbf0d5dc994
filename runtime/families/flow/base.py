"""What the runtime must know about a flow model, which is a diffusers pipeline's folder."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from runtime.config.flow import FlowSettings
from runtime.errors import EngineError, ModelError, SettingsError
from runtime.families.files import read_json
from runtime.pictures import Image, Pixels
from runtime.trajectory import Output

LATENTS = "latents"
Streams = dict[str, Tensor]
"""What is denoised, by name, batch first. The policy acts on `LATENTS`; others follow their ODE."""
Text = dict[str, Tensor]
"""One encoded prompt, with no batch axis."""
Encoder = Callable[[str], Text]
Decoder = Callable[[Streams], list[Output]]
Load = Callable[[str], Any]
"""Loads the diffusers model of that name in the pipeline."""

_EULER = "FlowMatchEulerDiscreteScheduler"
JOINT_ATTENTION = (
    *("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0"),
    *("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj", "attn.to_add_out"),
)


class FlowFamily(ABC):
    makes: ClassVar[tuple[str, ...]] = ("frames",)
    known_parts: ClassVar[tuple[str, ...]] = (
        *("transformer", "scheduler", "vae", "text_encoder", "tokenizer"),
    )
    adapted: ClassVar[tuple[str, ...]]
    """How the names of the layers that get LoRA end."""
    sized_by: ClassVar[tuple[str, ...]] = ("height", "width")
    """Which of the settings of size apply to it."""
    gains_from_compiling: ClassVar[bool] = False

    def __init__(self, folder: Path, parts: Sequence[str], *, is_toy: bool = False) -> None:
        """A toy was trained on `word_encoder`'s vectors, and has no text encoder."""
        self.folder, self.parts, self.is_toy = folder, parts, is_toy

    @cached_property
    def config(self) -> dict[str, Any]:
        return self.config_of("transformer")

    def config_of(self, part: str) -> dict[str, Any]:
        name = "scheduler_config.json" if part.endswith("scheduler") else "config.json"
        return read_json(self.folder / part / name)

    def check_scheduler(self) -> None:
        """Another's sigmas would not be one for each Euler step."""
        if (kind := self.config_of("scheduler").get("_class_name")) != _EULER:
            raise ModelError(f"{self.folder} has a {kind}, and only {_EULER} is supported")

    @abstractmethod
    def check(self, flow: FlowSettings) -> None:
        """Raises `SettingsError` for settings that this model cannot take."""

    @abstractmethod
    def shapes(self, flow: FlowSettings) -> dict[str, tuple[int, ...]]:
        """Of one sample's streams."""

    def tokens(self, flow: FlowSettings) -> int:
        """What one sample's streams add to the transformer's sequence."""
        return sum(shape[0] for shape in self.shapes(flow).values())

    @abstractmethod
    def sigmas(self, flow: FlowSettings, steps: int) -> dict[str, Tensor]:
        """Each stream's share of noise before every step, and after the last."""

    @abstractmethod
    def predict(
        self, model: Any, flow: FlowSettings, x: Streams, sigma: Mapping[str, float], text: Text
    ) -> Streams:
        """Returns each stream's flow: noise minus data."""

    def predict_each(
        self,
        model: Any,
        flow: FlowSettings,
        x: Streams,
        sigma: Mapping[str, float],
        texts: Sequence[Text],
    ) -> list[Streams]:
        return [self.predict(model, flow, x, sigma, text) for text in texts]

    def guide(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        return negative + scale * (positive - negative)

    @abstractmethod
    def text_encoder(self, device: torch.device, dtype: torch.dtype) -> Encoder: ...

    @abstractmethod
    def word_encoder(self, prompt: str) -> Text:
        """Stands in where the pipeline has no text encoder, or its weights are random."""

    @abstractmethod
    def decoder(self, load: Load, flow: FlowSettings) -> Decoder: ...

    def served_request(self, flow: FlowSettings) -> dict[str, Any]:
        """Its own fields in a request to sglang-diffusion, whose defaults turn guidance on."""
        size = {"height": flow.height, "width": flow.width}
        return size | {"guidance_scale": flow.guidance, "negative_prompt": flow.negative_prompt}

    def served_text(self, condition: Mapping[str, Any]) -> Text:
        """The server drops any first axis that is as long as its batch, so no rank is trusted."""
        tokens = condition["encoder_hidden_states"]
        return {"tokens": tokens.reshape(-1, tokens.shape[-1])}

    def served_output(self, pixels: Tensor) -> Output:
        return to_images(2 * pixels.reshape(1, -1, *pixels.shape[-2:]) - 1)[0]

    def served_adapter(self, adapter: dict[str, Tensor]) -> dict[str, Tensor]:
        """The server renames the layers, and stacks those that it has fused."""
        return adapter

    def unreturned_noise(self, flow: FlowSettings, seed: int) -> Streams:
        """Where the streams start that the server does not return. No batch axis."""
        return {}


def word_vectors(prompt: str, width: int) -> Tensor:
    """[words, width]. Each word has a fixed random vector."""
    streams = (torch.Generator().manual_seed(zlib.crc32(w.encode())) for w in prompt.split() or " ")
    return torch.stack([torch.randn(width, generator=stream) for stream in streams])


def for_batch(tensor: Tensor, batch: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype).expand(len(batch), *tensor.shape)


def check_image_size(flow: FlowSettings, multiple: int) -> None:
    if flow.height % multiple or flow.width % multiple:
        raise SettingsError(
            f"flow.height={flow.height} and flow.width={flow.width} must be multiples of {multiple}"
        )


def to_pixels(colours: Tensor) -> Pixels:
    """From [0, 1], with the channels last."""
    if not colours.isfinite().all():
        raise EngineError("a sample's pixels are not finite. Lower train.lr or flow.noise.")
    return (colours.float().clamp(0, 1) * 255).round().byte().contiguous().cpu().numpy()


def to_images(decoded: Tensor) -> list[Output]:
    """From [batch, 1 or 3, height, width] in [-1, 1]."""
    colours = decoded.float().expand(-1, 3, -1, -1).movedim(1, -1) / 2 + 0.5
    with ThreadPoolExecutor() as threads:  # The GPU waits for this.
        return [Output(image=image) for image in threads.map(Image.from_pixels, to_pixels(colours))]


def denormalise(latents: Tensor, vae: Any) -> Tensor:
    """Undoes the per-channel scaling of a VAE that states one."""
    mean, std = (
        latents.new_tensor(vae.config[key]).view(-1, *[1] * (latents.ndim - 2))
        for key in ("latents_mean", "latents_std")
    )
    return latents * std + mean
