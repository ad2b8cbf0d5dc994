"""The timed workloads: real models' shapes with random weights, and lengths that are set."""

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
SMOLLM2_135M = QWEN3_1_7B | {
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 64,
}
# Its layers take 11.6 GiB each, with Adam's state and an engine.
THINKER = QWEN3_1_7B | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
SD35_MEDIUM = {
    "_class_name": "SD3Transformer2DModel",
    "in_channels": 16,
    "patch_size": 2,
    "num_layers": 24,
    "num_attention_heads": 24,
    "caption_projection_dim": 1536,
    "joint_attention_dim": 4096,
    "pooled_projection_dim": 2048,
    "pos_embed_max_size": 384,
    "dual_attention_layers": list(range(13)),
    "qk_norm": "rms_norm",
}
SD35_VAE = {
    "_class_name": "AutoencoderKL",
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "latent_channels": 16,
    "scaling_factor": 1.5305,
    "shift_factor": 0.0609,
}
_CLIP_SIZES = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"
PICKSCORE = {
    "text_config": dict(zip(_CLIP_SIZES, (24, 1024, 4096, 16), strict=True)),
    "vision_config": dict(zip(_CLIP_SIZES, (32, 1280, 5120, 16), strict=True), patch_size=14),
    "projection_dim": 1024,
}
# What it leaves out is real by diffusers' defaults. Engine and trainer each hold 1.2 GiB a layer.
H3 = {
    "num_layers": 20,
    "_class_name": "MiniMaxH3Transformer3DModel",
    "in_channels": 24,
    "audio_in_channels": 32,
    "text_dim": 5120,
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


def tail(folder: Path, backbone: dict[str, Any], prompt_tokens: int | None) -> dict[str, Any]:
    """Prompts of 64 tokens. So many tokens are ends that the median length is 200, of 2,048."""
    ends = round((QWEN3_1_7B | backbone)["vocab_size"] * (1 - 0.5 ** (1 / 200)))
    recipe = text(folder, backbone | {"eos_token_id": [*range(6, 6 + ends)]}, prompt_tokens or 64)
    return recipe | {"rollout": {"prompts": 16, "group": 8, "max_length": 2048}}


def instant(folder: Path, backbone: dict[str, Any], prompt_tokens: int | None) -> dict[str, Any]:
    """256 groups of one token each from a minute model, so that only the runtime takes time."""
    minute = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    minute |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    recipe = text(folder, minute | backbone, prompt_tokens or 8)
    return recipe | {"rollout": recipe["rollout"] | {"prompts": 256, "max_length": 1}}


def moe(folder: Path, backbone: dict[str, Any], prompt_tokens: int | None) -> dict[str, Any]:
    """The same work, on the layers of Qwen3-Omni's thinker."""
    return text(folder, THINKER | backbone, prompt_tokens)


def smol(folder: Path, backbone: dict[str, Any], prompt_tokens: int | None) -> dict[str, Any]:
    """For a CPU: 4 prompts of 64 tokens, 8 samples of each, 32 new tokens."""
    recipe = text(folder, SMOLLM2_135M | backbone, prompt_tokens or 64)
    return recipe | {"rollout": recipe["rollout"] | {"prompts": 4, "max_length": 32}}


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


def sd35(folder: Path, backbone: dict[str, Any], prompt_tokens: int | None) -> dict[str, Any]:
    """2 prompts, 16 images of 512 x 512 each, 10 guided steps, and PickScore. No text encoder."""
    parts = {
        "transformer": SD35_MEDIUM | backbone,
        "vae": SD35_VAE,
        "scheduler": {"_class_name": "FlowMatchEulerDiscreteScheduler", "shift": 3.0},
    }
    words = prompt_tokens or 333
    return _write_pipeline(folder, "StableDiffusion3Pipeline", parts, words) | {
        # Its real encoders pad every text to one length.
        "flow": {"guidance": 4.5, "negative_prompt": "pad " * words},
        "rollout": {"prompts": 2, "group": 16},
        "rewards": [{"kind": "pickscore", "model": write_clip(folder / "clip", PICKSCORE)}],
    }


def h3(folder: Path, backbone: dict[str, Any], prompt_tokens: int | None) -> dict[str, Any]:
    """2 clips of 4 s at 672 x 384, in 4 steps. Both VAEs run, and no text encoder."""
    scaling = {"latents_mean": [0] * 32, "latents_std": [1] * 32}
    parts = {
        "transformer": H3 | backbone,
        "vae": {"_class_name": "AutoencoderKLMiniMaxH3"},
        "audio_vae": {"_class_name": "AutoencoderKLMiniMaxH3Audio", **scaling},
        "scheduler": {"shift": 12.0},
        "audio_scheduler": {"shift": 3.0},
    }
    return _write_pipeline(folder, "MiniMaxH3ModularPipeline", parts, prompt_tokens or 64) | {
        "flow": {"short_edge": 384, "steps": 4, "window": [1, 3], "noisy_steps": 1, "batch": 1},
        "rollout": {"prompts": 1, "group": 2},
        "train": {"lora": {"rank": 64, "alpha": 128}, "recompute": True},
    }


def random_reward(sample: object) -> float:
    return random.random()


_RANDOM_REWARD = {"kind": "python", "function": f"{Path(__file__).absolute()}:random_reward"}


def _write_pipeline(folder: Path, kind: str, parts: dict[str, Any], words: int) -> dict[str, Any]:
    for part, config in parts.items():
        (folder / "model" / part).mkdir(parents=True)
        name = "scheduler_config.json" if part.endswith("scheduler") else "config.json"
        (folder / "model" / part / name).write_text(json.dumps(config))
    index = {"_class_name": kind} | {part: ["diffusers"] for part in parts}
    (folder / "model/model_index.json").write_text(json.dumps(index))
    prompts = (" ".join(f"w{row}-{word}" for word in range(words)) for row in range(64))
    (folder / "train.jsonl").write_text("".join(json.dumps({"prompt": p}) + "\n" for p in prompts))
    return {
        "model": {"path": "model", "random_weights": True},
        "data": {"train": "train.jsonl"},
        "rewards": [_RANDOM_REWARD],
    }


def write_clip(folder: Path, shape: dict[str, Any]) -> str:
    import torch
    import transformers

    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.CLIPModel(transformers.CLIPConfig(**shape))
    model.half().save_pretrained(folder)
    del model
    torch.cuda.empty_cache()
    transformers.CLIPImageProcessorPil().save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({"<pad>": 0}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")
    wrapped.save_pretrained(folder)
    return str(folder)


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


WORKLOADS = {w.__name__: w for w in (text, tail, instant, moe, smol, speech, sd35, h3)}
