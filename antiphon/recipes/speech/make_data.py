# /// script
# requires-python = ">=3.14"
# dependencies = ["huggingface-hub", "numpy", "piper-tts", "soxr", "torch", "transformers"]
# ///
"""Rewrites the speech recipe's data and model description: `uv run make_data.py`.

Words are spoken by Piper (Rhasspy) with its `en_US-ljspeech-medium` voice, which was trained on
LJ Speech (Keith Ito and Linda Johnson, public domain), and encoded by Mimi (Kyutai, CC BY 4.0).
An utterance is two words' codes, joined. The warm-start rows often hold the wrong word on purpose:
a model trained on them speaks clearly, and leaves reinforcement learning something to fix.
"""

import json
from collections.abc import Iterable, Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import soxr
import torch
from huggingface_hub import hf_hub_download
from piper import PiperVoice, SynthesisConfig  # type: ignore[import-not-found]
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from transformers import MimiModel

Pair = tuple[str, str]
Frames = list[list[int]]

# Words that whisper-tiny still hears right after Mimi, in nearly every pair.
WORDS = ["window", "table", "purple", "forest", "picture", "silver", "station", "planet"]
SPECIAL_TOKENS = ["<|unk|>", "<|tts|>", "<|text|>", "<|audio|>", "<|ref_text|>", "<|ref_audio|>"]
VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
CODEC = "kyutai/mimi"
CODEBOOKS = 8
WIDTH = 96
HELD_OUT_DISTANCES = (3, 6)


def speak_words() -> dict[str, Frames]:
    files = [hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, f"{VOICE}.json")]
    voice = PiperVoice.load(*files)
    # Piper's noise cannot be seeded, so it is off. Lone words are clearer when slow.
    style = SynthesisConfig(noise_scale=0, noise_w_scale=0, length_scale=1.25)
    mimi = MimiModel.from_pretrained(CODEC)
    spoken = {}
    for word in WORDS:
        samples = np.concatenate([part.audio_float_array for part in voice.synthesize(word, style)])
        samples = soxr.resample(samples, voice.config.sample_rate, mimi.config.sampling_rate)
        with torch.inference_mode():
            encoded = mimi.encode(torch.tensor(samples)[None, None], num_quantizers=CODEBOOKS)
        spoken[word] = encoded[0][0].T.tolist()
    return spoken


def pairs(distances: Iterable[int]) -> list[Pair]:
    """Each distance along the word list puts every word once in each position."""
    return [
        (word, WORDS[(index + distance) % len(WORDS)])
        for distance in distances
        for index, word in enumerate(WORDS)
    ]


def warm_start_rows(prompts: list[Pair], spoken: dict[str, Frames]) -> Iterator[dict[str, Any]]:
    """Half the time, in each position, the next word of the list is spoken instead."""
    for prompt in prompts:
        choices = ((word, WORDS[(WORDS.index(word) + 1) % len(WORDS)]) for word in prompt)
        for first, second in product(*choices):
            yield {"prompt": " ".join(prompt), "codes": spoken[first] + spoken[second]}


def tokenizer() -> Tokenizer:
    vocabulary = {token: index for index, token in enumerate(SPECIAL_TOKENS + WORDS)}
    words = Tokenizer(models.WordLevel(vocabulary, unk_token=SPECIAL_TOKENS[0]))
    words.normalizer = normalizers.Lowercase()
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.add_special_tokens(SPECIAL_TOKENS)
    return words


def model_config() -> dict[str, Any]:
    return {
        "model_type": "higgs_multimodal_qwen3",
        "architectures": ["HiggsMultimodalQwen3ForConditionalGeneration"],
        "audio_token_id": -100,
        "text_config": {
            "model_type": "qwen3",
            "vocab_size": len(SPECIAL_TOKENS + WORDS),
            "num_hidden_layers": 2,
            "hidden_size": WIDTH,
            "intermediate_size": 4 * WIDTH,
            "hidden_act": "silu",
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "head_dim": 32,
            "attention_bias": False,
            "rms_norm_eps": 1e-6,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
            "max_position_embeddings": 128,
            "tie_word_embeddings": True,
        },
        "audio_encoder_config": {
            "encoder_type": "discrete",
            "num_codebooks": CODEBOOKS,
            "vocab_size": 2048 + 2,  # Mimi's codes, then the begin and end codes
            "out_dim": WIDTH,
            "tie_word_embeddings": True,
            "use_delay_pattern": True,
            "codec": CODEC,
        },
    }


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    path.write_text("".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows))


def main() -> None:
    folder = Path(__file__).parent
    train = pairs(d for d in range(len(WORDS)) if d not in HELD_OUT_DISTANCES)
    for name, prompts in (("train.jsonl", train), ("eval.jsonl", pairs(HELD_OUT_DISTANCES))):
        write_rows(folder / name, ({"prompt": " ".join(p), "language": "en"} for p in prompts))
    write_rows(folder / "codes.jsonl", warm_start_rows(train, speak_words()))
    (folder / "model").mkdir(exist_ok=True)
    tokenizer().save(str(folder / "model" / "tokenizer.json"))
    (folder / "model" / "config.json").write_text(json.dumps(model_config(), indent=2) + "\n")


if __name__ == "__main__":
    main()
