"""Turns codec frames into waveforms, many clips at a time."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn
from transformers import (
    HiggsAudioV2TokenizerConfig,
    HiggsAudioV2TokenizerModel,
    MimiModel,
)
from transformers.models.dac.modeling_dac import Snake1d
from transformers.models.mimi.modeling_mimi import MimiConv1d, MimiConvTranspose1d

from runtime.audio import Waveform
from runtime.devices import fused, has_fast_bfloat16
from runtime.errors import ModelError
from runtime.models import load_whole, model_folder
from runtime.trajectory import Ids

# Padded audio in one forward pass. A CPU is fastest while the activations fit in its cache.
_BATCH_SECONDS = {"cpu": 8, "cuda": 256}
_FRAME_STEP = 25

_HIGGS_DECODER_TENSOR = re.compile(
    r"acoustic_decoder\..+|fc2\..+|quantizer\.quantizers\.\d+\.(codebook\.embed|project_out\..+)"
)


@dataclass(frozen=True)
class Codec:
    """A frozen audio decoder. Call it from one thread at a time."""

    rate: int
    codebook_size: int
    codebooks: int
    """The most codebooks that a frame may have."""
    samples_per_frame: int
    device: torch.device
    forward: Callable[[Tensor, Tensor], Tensor]
    """Right-padded codes [B, Q, F] and frame counts [B] to samples [B, F * samples_per_frame]."""

    @torch.inference_mode()
    def decode(self, clips: Sequence[Ids]) -> list[Waveform]:
        """Decodes [F, Q] clips of any lengths. Up to rounding, each sounds as it would alone."""
        waveforms = [np.zeros(0, np.float32) for _ in clips]
        for batch in self._batches([len(clip) for clip in clips]):
            rows = [torch.tensor(clips[index], dtype=torch.long) for index in batch]
            codes = nn.utils.rnn.pad_sequence(rows, batch_first=True).transpose(1, 2)
            frames = torch.tensor([len(row) for row in rows])
            padded = self.forward(codes.to(self.device), frames.to(self.device)).float().cpu()
            for index, samples in zip(batch, padded.numpy(), strict=True):
                waveforms[index] = samples[: len(clips[index]) * self.samples_per_frame].copy()
        return waveforms

    def _batches(self, lengths: list[int]) -> Iterator[list[int]]:
        """Groups the indices of non-empty clips, longest first so that little is padding."""
        budget = _BATCH_SECONDS[self.device.type] * self.rate // self.samples_per_frame
        waiting = sorted((i for i, n in enumerate(lengths) if n), key=lambda i: -lengths[i])
        while waiting:
            size = max(1, budget // lengths[waiting[0]])
            yield waiting[:size]
            waiting = waiting[size:]


def load_mimi(name: str, device: str | torch.device) -> Codec:
    """Loads Kyutai's Mimi from a folder or the hub."""
    device = torch.device(device)
    model = load_whole(MimiModel, model_folder(name), dtype=_dtype(device))
    nn.Module.to(model, device)
    config = model.config
    if (config.use_causal_conv, config.pad_mode, config.trim_right_ratio) != (True, "constant", 1):
        raise ModelError(f"{name} does not pad as Mimi does: causally, and with zeros")
    for layer in model.decoder.decoder_seanet.modules():
        if isinstance(layer, MimiConv1d | MimiConvTranspose1d):
            vars(layer)["forward"] = _causal(layer.conv)

    def forward(codes: Tensor, frames: Tensor) -> Tensor:
        # Mimi is causal: padding on the right cannot reach a clip's own samples.
        samples: Tensor = model.decode(codes, return_dict=False)[0]
        return samples[:, 0]

    return Codec(
        rate=config.sampling_rate,
        codebook_size=config.codebook_size,
        codebooks=config.num_quantizers,
        samples_per_frame=config.frame_size,
        device=device,
        forward=forward,
    )


def _causal(conv: nn.Conv1d | nn.ConvTranspose1d) -> Callable[..., Tensor]:
    """The same layer with its channels last in memory, which is over twice as fast on a CPU."""
    assert conv.bias is not None
    (stride,), (dilation,), weight = conv.stride, conv.dilation, conv.weight.detach()
    if conv.transposed:  # It is a plain one whose channels are `stride` samples side by side.
        weight = weight.unflatten(2, (-1, stride)).flip(2).permute(3, 1, 0, 2).flatten(0, 1)
    weight = weight[:, :, None].contiguous(memory_format=torch.channels_last)
    bias, reach = conv.bias.detach().repeat(stride), (weight.shape[-1] - 1) * dilation

    def forward(x: Tensor, **_: None) -> Tensor:
        x = x[:, :, None].contiguous(memory_format=torch.channels_last)
        y = nn.functional.conv2d(x, weight, bias, padding=(0, reach), dilation=(1, dilation))
        return y[:, :, 0, : x.shape[-1]].mT.reshape(len(x), -1, conv.out_channels).mT

    return forward


def load_higgs(tensors: Mapping[str, Tensor] | None, device: str | torch.device) -> Codec:
    """Builds Higgs' own codec from a checkpoint's codec tensors, or at random for None."""
    device = torch.device(device)
    config = higgs_config()
    # The encoders, most of the model, stay on the meta device and cost nothing.
    with torch.device("meta"):
        model = HiggsAudioV2TokenizerModel(config).eval()
    shapes = {
        name: tensor.shape
        for name, tensor in model.state_dict().items()
        if _HIGGS_DECODER_TENSOR.fullmatch(name)
    }
    tensors = _random_tensors(shapes) if tensors is None else tensors
    check_tensors(tensors, shapes)
    weights = {name: tensors[name].to(device, _dtype(device)) for name in shapes}
    model.load_state_dict(weights, strict=False, assign=True)
    return Codec(
        rate=config.sample_rate,
        codebook_size=config.codebook_size,
        codebooks=config.num_quantizers,
        samples_per_frame=config.hop_length,
        device=device,
        forward=partial(_decode_masked, model),
    )


def higgs_config() -> HiggsAudioV2TokenizerConfig:
    """Checkpoints hold no codec config. Theirs has 8 codebooks at 25 frames a second."""
    strides = [8, 5, 4, 2, 3]
    acoustic = {
        "model_type": "dac",
        "hidden_size": 256,
        "decoder_hidden_size": 1024,
        "downsampling_ratios": strides,
        "upsampling_ratios": strides,
    }
    return HiggsAudioV2TokenizerConfig(
        acoustic_model_config=acoustic, target_bandwidths=[0.5, 1, 1.5, 2]
    )


def _decode_masked(model: HiggsAudioV2TokenizerModel, codes: Tensor, frames: Tensor) -> Tensor:
    """Higgs' convolutions look ahead, so each is shown zeros past a clip's end, as if alone."""
    count = codes.shape[-1]
    if codes.is_cuda:  # cuDNN takes longer to plan for a new length than to decode it.
        codes = nn.functional.pad(codes, (0, -count % _FRAME_STEP))
    decoder, longest = model.acoustic_decoder, codes.shape[-1]
    within = torch.arange(longest, device=codes.device) < frames[:, None]
    # Each convolution but the first follows a snake.
    for layer in decoder.modules():
        if isinstance(layer, Snake1d):
            vars(layer)["forward"] = lambda x, alpha=layer.alpha: _snake(
                x, alpha, frames * (x.shape[-1] // longest)
            )
    with decoder.conv1.register_forward_pre_hook(lambda _, given: given[0] * within[:, None]):
        samples: Tensor = model.decode(codes, return_dict=False)
    return samples[:, 0, : count * model.config.hop_length]


@fused(any_shape=True)
def _snake(x: Tensor, alpha: Tensor, lengths: Tensor) -> Tensor:
    within = torch.arange(x.shape[-1], device=x.device) < lengths[:, None, None]
    return (x + (alpha * x).sin().square() / (alpha + 1e-9)).where(within, 0)


def check_tensors(tensors: Mapping[str, Tensor], shapes: Mapping[str, torch.Size]) -> None:
    if missing := [name for name in shapes if name not in tensors]:
        raise ModelError(
            f"the checkpoint lacks {len(missing)} of the {len(shapes)} tensors of its audio "
            f"codec: {', '.join(missing[:3])}{', ...' if missing[3:] else ''}"
        )
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise ModelError(
                f"the codec tensor {name} has shape {list(tensors[name].shape)}, not {list(shape)}"
            )


def _random_tensors(shapes: Mapping[str, torch.Size]) -> dict[str, Tensor]:
    """Scaled so that the output is audible noise, neither silent nor clipped."""
    generator = torch.Generator().manual_seed(0)
    return {
        name: torch.ones(shape)
        if name.endswith("alpha")
        else torch.randn(shape, generator=generator) * _spread(shape)
        for name, shape in shapes.items()
    }


def _spread(shape: torch.Size) -> float:
    return 0.5 / float(np.sqrt(shape[1:].numel())) if len(shape) > 1 else 0.01


def _dtype(device: torch.device) -> torch.dtype:
    """The server decodes in bfloat16 too. That moves a waveform by about 1%."""
    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32
