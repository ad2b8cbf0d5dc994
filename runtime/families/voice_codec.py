"""Turns a reference recording into codec frames. It runs once a file, before the run starts."""

from collections.abc import Callable, Mapping

import numpy as np
import soxr
import torch
from torch import Tensor
from transformers import HiggsAudioV2TokenizerModel, MimiModel

from runtime.audio import Waveform
from runtime.families.codec import check_tensors, higgs_config
from runtime.models import load_whole, model_folder
from runtime.trajectory import Ids

Encoder = Callable[[Waveform, int, int], Ids]
"""From mono samples, their rate and a number of frames F, to [F, Q] codes."""

# Buffers that only the codec's own training reads.
_UNUSED = ("inited", "cluster_size", "embed_avg", "masked_spec_embed")


def mimi_encoder(name: str, codebooks: int) -> Encoder:
    model = load_whole(MimiModel, model_folder(name))
    config = model.config
    return _encoder(
        lambda samples: model.encode(samples, num_quantizers=codebooks, return_dict=False)[0],
        config.sampling_rate,
        config.frame_size,
    )


def higgs_encoder(tensors: Mapping[str, Tensor] | None) -> Encoder:
    """Takes a checkpoint's codec tensors, or None for seeded random ones."""
    config = higgs_config()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = HiggsAudioV2TokenizerModel(config).eval()
    if tensors is not None:
        state = model.state_dict()
        check_tensors(tensors, {n: t.shape for n, t in state.items() if not n.endswith(_UNUSED)})
        model.load_state_dict(tensors, strict=False)
    return _encoder(
        lambda samples: model.encode(samples, return_dict=False),
        config.sample_rate,
        config.hop_length,
    )


def _encoder(forward: Callable[[Tensor], Tensor], codec_rate: int, frame_size: int) -> Encoder:
    @torch.inference_mode()
    def encode(waveform: Waveform, rate: int, frames: int) -> Ids:
        samples = soxr.resample(waveform, rate, codec_rate)[: frames * frame_size]
        samples = np.pad(samples, (0, frames * frame_size - len(samples)))
        codes: Ids = forward(torch.from_numpy(samples)[None, None])[0].T.int().numpy()
        return codes

    return encode
