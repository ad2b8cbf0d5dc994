"""The timed workloads: real models' shapes with random weights, and every length forced."""

import json
import random
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

QWEN3_1_7B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "max_position_embeddings": 4096,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "eos_token_id": 1,
}
HIGGS_4B = QWEN3_1_7B | {
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
}


def text(folder: Path, backbone: dict[str, Any], prompt_tokens: int | None) -> dict[str, Any]:
    """16 prompts of 512 tokens, 8 samples of each, 256 new tokens."""
    config = QWEN3_1_7B | backbone
    recipe = _write(folder, config, config["vocab_size"], prompt_tokens or 512)
    (folder / "model/tokenizer_config.json").write_text(
        json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"})
    )
    return recipe | {
        "rollout": {"prompts": 16, "group": 8, "max_length": 256, "ignore_stop": True},
        "rewards": [_RANDOM_REWARD],
    }


def speech(folder: Path, backbone: dict[str, Any], prompt_tokens: int | None) -> dict[str, Any]:
    """16 prompts, 8 clips of 8 s each, Higgs' own codec, and Whisper large-v3-turbo's shape."""
    config = {
        "model_type": "higgs_multimodal_qwen3",
        "text_config": HIGGS_4B | backbone,
        "audio_encoder_config": {"num_codebooks": 8, "vocab_size": 1026},
    }
    recipe = _write(folder, config, (HIGGS_4B | backbone)["vocab_size"], prompt_tokens or 32)
    return recipe | {
        "rollout": {"prompts": 16, "group": 8, "max_length": 207, "ignore_stop": True},
        # A random Whisper scores every clip alike, so a second reward supplies the advantages.
        "rewards": [{"kind": "whisper", "random_weights": True}, _RANDOM_REWARD],
    }


def random_reward(sample: object) -> float:
    return random.random()


_RANDOM_REWARD = {"kind": "python", "function": f"{Path(__file__).absolute()}:random_reward"}


def _write(folder: Path, config: dict[str, Any], words: int, prompt_tokens: int) -> dict[str, Any]:
    (folder / "model").mkdir()
    (folder / "model/config.json").write_text(json.dumps(config))
    names = ["<pad>", "<eos>", "<|tts|>", "<|text|>", "<|audio|>", "<|ref_audio|>"]
    names += [f"w{index}" for index in range(len(names), words)]
    tokenizer = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(names[2:6])
    tokenizer.save(str(folder / "model/tokenizer.json"))
    draw = random.Random(0)
    prompts = (" ".join(draw.choices(names[6:], k=prompt_tokens)) for _ in range(512))
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))
    return {"model": {"path": "model", "random_weights": True}, "data": {"train": "train.jsonl"}}


WORKLOADS = {"text": text, "speech": speech}
