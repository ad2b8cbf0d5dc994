from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import HiggsAudioV2TokenizerModel, MimiModel

from runtime.errors import ModelError
from runtime.families.codec import higgs_config, load_higgs, load_mimi

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_fp32(monkeypatch):
    monkeypatch.setattr("runtime.families.codec.has_fast_bfloat16", lambda _: False)


def test_bfloat16_stays_close_to_fp32(monkeypatch):
    (exact,) = load_mimi("kyutai/mimi", "cpu").decode(random_clips(3))
    monkeypatch.setattr("runtime.families.codec.has_fast_bfloat16", lambda _: True)
    (fast,) = load_mimi("kyutai/mimi", "cpu").decode(random_clips(3))
    assert 0 < np.linalg.norm(fast - exact) < 0.05 * np.linalg.norm(exact)


def random_clips(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(1024, size=(length, 8), dtype=np.int32) for length in lengths]


def assert_each_matches_the_stock_model_alone(codec, stock):
    clips = random_clips(2, 0, 6, 1, 6)
    waveforms = codec.decode(clips)
    assert [len(w) for w in waveforms] == [len(c) * codec.samples_per_frame for c in clips]
    for clip, waveform in zip(clips, waveforms, strict=True):
        assert waveform.dtype == np.float32
        if len(clip):
            with torch.no_grad():
                alone = stock.decode(torch.tensor(clip).long().T[None]).audio_values[0, 0].numpy()
            assert alone.std() > 0
            np.testing.assert_allclose(waveform, alone, atol=1e-3 * alone.std())


@pytest.fixture(scope="module")
def stock_higgs():
    torch.manual_seed(0)
    config = higgs_config()
    config.semantic_model_config.num_hidden_layers = 0
    model = HiggsAudioV2TokenizerModel(config).eval()
    for quantizer in model.quantizer.quantizers:
        quantizer.codebook.embed.normal_()
    for name, tensor in model.acoustic_decoder.state_dict().items():
        if name.endswith(("bias", "alpha")):  # They start as zeros and ones.
            tensor += 0.1 * torch.randn_like(tensor)
    return model


def test_mimi_decodes_a_ragged_batch_as_the_stock_model_does_clip_by_clip():
    codec = load_mimi("kyutai/mimi", "cpu")
    assert (codec.rate, codec.codebook_size, codec.samples_per_frame) == (24_000, 2048, 1920)
    assert_each_matches_the_stock_model_alone(codec, MimiModel.from_pretrained("kyutai/mimi"))


def test_higgs_decodes_a_ragged_batch_as_the_stock_model_does_clip_by_clip(stock_higgs):
    codec = load_higgs(stock_higgs.state_dict(), "cpu")
    assert (codec.rate, codec.codebook_size, codec.codebooks) == (24_000, 1024, 8)
    assert codec.samples_per_frame == 960
    assert_each_matches_the_stock_model_alone(codec, stock_higgs)


def test_a_missing_or_misshapen_decoder_tensor_is_named(stock_higgs):
    tensors = stock_higgs.state_dict()
    with pytest.raises(ModelError, match=r"fc2\.bias has shape \[3\], not \[256\]"):
        load_higgs(tensors | {"fc2.bias": torch.zeros(3)}, "cpu")
    del tensors["quantizer.quantizers.7.codebook.embed"]
    with pytest.raises(ModelError, match=r"quantizers\.7\.codebook\.embed"):
        load_higgs(tensors, "cpu")


def test_random_weights_repeat_and_are_audible():
    first, second = (load_higgs(None, "cpu").decode(random_clips(3))[0] for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert first.std() > 0.005
    assert np.abs(first).max() < 1


def test_a_big_batch_is_decoded_in_bounded_passes_and_keeps_its_order():
    shapes = []

    def echo(codes, frames):
        shapes.append(codes.shape)
        return codes[:, 0].repeat_interleave(960, dim=1)

    codec = replace(load_higgs(None, "cpu"), forward=echo)
    clips = random_clips(*range(60), 500)
    for clip, waveform in zip(clips, codec.decode(clips), strict=True):
        np.testing.assert_array_equal(waveform[::960], clip[:, 0])
    assert all(batch == 1 or batch * frames <= 200 for batch, _, frames in shapes)
    assert len(shapes) < 20
    assert codec.decode([]) == []
