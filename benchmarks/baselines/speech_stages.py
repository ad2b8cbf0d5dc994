"""Higgs' codec and Whisper as transformers has them, with random weights, in batches."""

import torch
import torchaudio
import transformers
from work import DEVICE, DTYPE, SETTINGS, Clock, backbone

ASR, STRIDES, CLIPS = SETTINGS["rewards"][0], [8, 5, 4, 2, 3], 32


def build_codec() -> transformers.HiggsAudioV2TokenizerModel:
    acoustic = {"model_type": "dac", "hidden_size": 256, "decoder_hidden_size": 1024}
    acoustic |= {"downsampling_ratios": STRIDES, "upsampling_ratios": STRIDES}
    config = transformers.HiggsAudioV2TokenizerConfig(
        acoustic_model_config=acoustic, target_bandwidths=[0.5, 1, 1.5, 2]
    )
    return transformers.HiggsAudioV2TokenizerModel(config).to(DTYPE).eval()


@torch.inference_mode()
def main() -> None:
    name, half = ASR["model"], torch.float16 if DEVICE == "cuda" else DTYPE
    with torch.device(DEVICE):
        codec = build_codec()
        config = transformers.WhisperConfig.from_pretrained(name)
        whisper = transformers.WhisperForConditionalGeneration(config).to(half).eval()
    whisper.generation_config = transformers.GenerationConfig.from_pretrained(name)
    extract = transformers.WhisperFeatureExtractor.from_pretrained(name)
    resample = torchaudio.transforms.Resample(codec.config.sample_rate, 16_000).to(DEVICE)
    cells, clock, tokens = backbone()[1], Clock(), ASR["forced_tokens"]
    for lengths in clock.each_step():
        frames = torch.randint(1024, (len(lengths), cells, max(lengths) - cells + 1), device=DEVICE)
        with clock.stage("codec"):
            batches = [codec.decode(codes).audio_values[:, 0] for codes in frames.split(CLIPS)]
        with clock.stage("asr"):
            for clips in batches:
                heard = list(resample(clips.float()).cpu().numpy())
                features = extract(heard, sampling_rate=16_000, device=DEVICE, return_tensors="pt")
                # Whisper's own `generate` would go on to further segments after a timestamp.
                transformers.GenerationMixin.generate(
                    whisper,
                    features.input_features.to(DEVICE, half),
                    min_new_tokens=tokens,
                    max_new_tokens=tokens,
                ).tolist()
    clock.report()


if __name__ == "__main__":
    main()
