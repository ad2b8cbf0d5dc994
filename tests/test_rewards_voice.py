"""The rewards for how speech sounds, and the files that it may come in."""

import json

import av
import numpy as np
import pytest
import soundfile
import torch
from transformers import Wav2Vec2FeatureExtractor, WavLMConfig, WavLMForXVector

import antiphon
from runtime.audio import Audio
from runtime.errors import DataError, RewardError
from runtime.rewards.base import Sample
from runtime.rewards.settings import DurationSettings, SpeakerSettings


def voice(pitch, seconds=1.5, rate=16000):
    """Harmonics of a pitch that wanders, which passes for a voice."""
    time = np.arange(int(seconds * rate)) / rate
    phase = 2 * np.pi * np.cumsum(pitch * (1 + 0.3 * np.sin(9 * time))) / rate
    return np.float32(sum(np.sin(k * phase) / k for k in range(1, 9)) / 4)


def write_m4a(file, channels, rate):
    with av.open(str(file), "w") as clip:
        track = clip.add_stream("aac", rate, layout="stereo")
        frame = av.AudioFrame.from_ndarray(channels.T.copy(), "fltp", "stereo")
        frame.sample_rate, frame.pts = rate, 0
        clip.mux([*track.encode(frame), *track.encode()])


@pytest.mark.parametrize(
    ("name", "rate"),
    [("a.wav", 8000), ("a.flac", 96000), ("a.mp3", 44100), ("a.ogg", 22050), ("a.M4A", 48000)],
)
def test_any_common_format_rate_and_channel_count_is_scored(tmp_path, name, rate):
    (tmp_path / "clips").mkdir()
    write = write_m4a if name.endswith("M4A") else soundfile.write
    write(tmp_path / "clips" / name, voice(120, 2, rate)[:, None].repeat(2, axis=1), rate)
    (tmp_path / "rows.csv").write_text(f"prompt,audio,seconds\nhello,clips\\{name},2\n")
    (line,) = antiphon.score("speech", tmp_path / "rows.csv", "rewards=[{kind: duration}]")
    assert line["reward"] == 1 and line["duration/seconds"] == pytest.approx(2, abs=0.06)
    assert Audio.read(tmp_path / "clips" / name).waveform()[0].std() > 0.15


async def test_duration_punishes_slow_and_hurried_speech_alike():
    settings, text = DurationSettings(), "thirty letters, spaces counted"
    clips = [Audio.from_waveform(np.zeros(int(s * 8000), "f4"), 8000) for s in (2, 2.4, 4, 1, 0)]
    samples = [Sample(text, audio=clip) for clip in (*clips, Audio(b"broken"))]
    scores = await settings.build("cpu", False).score(
        [*samples, Sample("十个汉字要说两秒钟呢", audio=clips[0])]
    )
    assert [score.reward for score in scores] == pytest.approx([1, 1, 0.6, 0.6, 0, 0, 1])
    with pytest.raises(DataError, match=r"such as 2\.5, not '2,5'"):
        settings.check_row(text, {"seconds": "2,5"})


def test_speaker_similarity_is_the_cosine_of_transformers_own_x_vectors(tmp_path):
    torch.manual_seed(0)
    config = WavLMConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        conv_dim=[8] * 7,
        tdnn_dim=[16] * 5,
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.5,
    )
    model, features = WavLMForXVector(config).eval(), Wav2Vec2FeatureExtractor()
    for part in (model, features):
        part.save_pretrained(tmp_path / "model")
    clips = {"own": voice(110), "other": voice(290), "short": voice(110, 0.2), "silent": voice(0)}
    for name, clip in clips.items():
        soundfile.write(tmp_path / f"{name}.wav", clip, 16000, "FLOAT")
    rows = [
        {"prompt": "hi", "audio": f"{name}.wav", "reference_audio": "own.wav"} for name in clips
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    reward = f"rewards=[{{kind: speaker, model: {tmp_path / 'model'}}}]"
    own, other, short, silent = (
        s["reward"] for s in antiphon.score("speech", tmp_path / "rows.json", reward)
    )
    inputs = features([clips["own"], clips["other"]], sampling_rate=16000, return_tensors="pt")
    expected = torch.cosine_similarity(*model(**inputs).embeddings.detach(), dim=0)
    assert (own, other, silent) == pytest.approx((1, float(expected), -1), abs=1e-5)
    assert other < 1 - 1e-4 and -1 < short < 1
    model.wavlm.save_pretrained(tmp_path / "headless")
    with pytest.raises(RewardError, match="needs an x-vector model"):
        SpeakerSettings(model=str(tmp_path / "headless")).check()
    with pytest.raises(DataError, match="needs a `reference_audio`"):
        SpeakerSettings().check_row("hi", {})
