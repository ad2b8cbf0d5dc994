import json

import av
import numpy as np
import pytest
import soundfile
import torch

from antiphon.recipes import find_recipe
from runtime.audio import Audio
from runtime.config.train import ObjectiveSettings
from runtime.engines.base import Request
from runtime.errors import DataError, ModelError
from runtime.families import load_family
from runtime.families.codec import load_mimi
from runtime.families.delay import undelay
from runtime.families.voice_codec import higgs_encoder
from runtime.training.grpo import GrpoStep
from runtime.trajectory import PLACEHOLDER, Group, Prompt, Score
from tests.support.models import Reference
from tests.support.parts import loaded_engine, new_trainer, prompts_in

DEMO = find_recipe("speech").with_suffix("")


def load(folder, family, **row):
    (folder / "rows.jsonl").write_text(json.dumps({"prompt": "window table", **row}))
    return prompts_in(folder / "rows.jsonl", family)


async def test_engine_and_trainer_condition_on_the_reference_as_transformers_does(models):
    model, codes = models["higgs"], np.random.default_rng(0).integers(0, 10, (5, 8), np.int32)
    voiced = Prompt(0, {}, np.int32([24, 27, *[PLACEHOLDER] * 5, 25, 4, 26]), codes)
    plain = Prompt(1, {}, np.int32([24, 25, 4, 26]))
    engine, groups = await loaded_engine(model), []
    for slot, prompt in enumerate((plain, voiced)):
        samples = await engine.generate(Request(prompt, (0, 1), 12, 1.0))
        groups.append(Group(0, slot, prompt, tuple(samples), (Score(0.0), Score(1.0))))

    reference = Reference(model)
    embed = reference.model.embed_tokens.forward
    rows = sum(reference.table.view(8, 10, -1)[c, codes[:, c]] for c in range(8))
    reference.model.embed_tokens.forward = lambda ids: torch.cat(
        [embed(ids[:2]), rows, embed(ids[7:])]
    )
    for sample in groups[1].samples:
        expected = reference.logprobs(voiced.tokens, sample.actions, sample.mask).detach()
        np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4, rtol=0)
    for tokens in (4096, 24):
        step = GrpoStep(new_trainer(model, tokens), ObjectiveSettings(), 1.0, 1)
        step.learn(groups)
        assert step.finish()["logprob_gap_max"] < 1e-4


def test_a_recording_at_any_rate_becomes_the_codes_of_its_speech(tmp_path):
    family = load_family(str(DEMO / "model"))
    frames = np.int32(json.loads((DEMO / "codes.jsonl").read_text().partition("\n")[0])["codes"])
    (speech,) = load_mimi("kyutai/mimi", "cpu").decode([frames])
    soundfile.write(tmp_path / "voice.flac", np.repeat(speech, 2)[:-7, None] * [1, 1], 48000)
    data = load(tmp_path, family, reference_audio="voice.flac", reference_text="silver")
    data.encode_voices(family.voice_encoder(random_weights=False))
    assert data[0].codes.shape == ((data[0].tokens == PLACEHOLDER).sum(), 8)
    assert (undelay(data[0].codes)[:, 0] == frames[:, 0]).mean() > 0.5


@pytest.mark.slow
def test_higgs_own_codec_gives_a_frame_for_each_40_ms_and_needs_all_its_tensors():
    noise = np.random.default_rng(0).normal(0, 0.1, 17000).astype(np.float32)
    assert higgs_encoder(None)(noise, 16000, 27).shape == (27, 8)
    with pytest.raises(ModelError, match="tensors of its audio codec"):
        higgs_encoder({})


@pytest.mark.parametrize(
    ("name", "row", "message"),
    [
        ("higgs", {"reference_text": "w4"}, "no `reference_audio`"),
        ("higgs", {"reference_audio": "absent.wav"}, "does not exist"),
        ("higgs", {"reference_audio": "rows.jsonl"}, "is not an audio file"),
        ("higgs", {"reference_audio": "long.wav"}, "lasts 61.0 s"),
        ("higgs", {"reference_audio": "silent.wav"}, "is silent"),
        ("qwen3", {"reference_audio": "long.wav"}, "cannot clone"),
    ],
)
def test_a_bad_reference_is_reported_by_line(tmp_path, models, name, row, message):
    soundfile.write(tmp_path / "long.wav", np.zeros(61 * 8000), 8000)
    soundfile.write(tmp_path / "silent.wav", np.zeros(8000), 8000)
    with pytest.raises(DataError, match=f"line 1: .*{message}"):
        load(tmp_path, load_family(str(models[name])), **row)


def test_an_mp3_that_does_not_state_its_length_is_read_whole(tmp_path):
    loud = np.random.default_rng(0).normal(0, 0.2, (1, 44100)).astype(np.float32)
    with av.open(tmp_path / "voice.mp3", "w", options={"write_xing": "0"}) as file:
        track = file.add_stream("libmp3lame", 44100, {"abr": "1", "b": "96k"}, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.pad(loud, [(0, 0), (0, 3 * 44100)]), "fltp", "mono")
        frame.sample_rate, frame.pts = 44100, 0
        file.mux([*track.encode(frame), *track.encode()])
    assert Audio.read(tmp_path / "voice.mp3").seconds == pytest.approx(4, abs=0.1)
