"""Tiny pipelines of every flow family in the real on-disk format, and a run's parts with no Ray."""

import json
import shutil

import diffusers
import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from antiphon.recipes import BUILT_IN
from runtime.backends import load_backend
from runtime.config.run import Settings
from runtime.data.order import sample_seeds
from runtime.engines.base import EngineSpec, Request
from runtime.training.grpo import GrpoStep
from runtime.trajectory import Group, Prompt, Score, Version
from tests.support.parts import DEVICE, copy_of, refit

PROMPTS = ["a cat", "a red cat on a very small boat", "boat"]
SIZES = {
    "sd3": {"height": 16, "width": 8, "guidance": 3},
    "qwen": {"height": 16, "width": 8, "guidance": 3},
    "h3": {"aspect_ratio": "16:9", "short_edge": 32, "seconds": 0.9},
}
H3_MODELS = ("transformer", "vae", "audio_vae")
_SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


def tokenizer():
    words = ["<unk>", "<pad>", *dict.fromkeys(" ".join(PROMPTS).split())]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", model_max_length=12
    )


def write_sd3(folder):
    clip = transformers.CLIPTextConfig(**_SMALL, num_hidden_layers=2, projection_dim=8)
    t5 = transformers.T5Config(vocab_size=32, d_model=64, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
    diffusers.StableDiffusion3Pipeline(
        diffusers.SD3Transformer2DModel(
            *(8, 2, 4, 2, 8, 2, 64, 16, 16, 4, 8), dual_attention_layers=(0,), qk_norm="rms_norm"
        ),
        diffusers.FlowMatchEulerDiscreteScheduler(shift=3),
        diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2,
            up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=(4, 4),
            norm_num_groups=2,
            scaling_factor=1.5,
            shift_factor=0.06,
        ),
        *(transformers.CLIPTextModelWithProjection(clip), tokenizer()),
        *(transformers.CLIPTextModelWithProjection(clip), tokenizer()),
        *(transformers.T5EncoderModel(t5), tokenizer()),
    ).save_pretrained(folder)


def _language(layers):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    return _SMALL | {"num_hidden_layers": layers, "num_key_value_heads": 2, "rope_parameters": rope}


def write_qwen(folder):
    encoder = transformers.Qwen2_5_VLConfig(text_config=_language(1), vision_config=_VISION)
    diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, shift_terminal=0.02, max_shift=0.9, max_image_seq_len=8192
        ),
        diffusers.AutoencoderKLQwenImage(
            8, 4, [1, 1], 1, [], [False], latents_mean=[0.3, 0, 0, -1], latents_std=[1, 2, 3, 1]
        ),
        transformers.Qwen2_5_VLForConditionalGeneration(encoder),
        tokenizer(),
        diffusers.QwenImageTransformer2DModel(2, 16, 4, 2, 16, 2, 32, axes_dims_rope=(4, 6, 6)),
    ).save_pretrained(folder)


def write_h3(folder):
    shutil.copytree(BUILT_IN["video"].with_suffix("") / "model", folder, dirs_exist_ok=True)
    text = _language(53) | {"head_dim": 16}
    encoder = transformers.Qwen3VLConfig(text_config=text, vision_config=_VISION)
    transformers.Qwen3VLForConditionalGeneration(encoder).save_pretrained(folder / "text_encoder")
    tokenizer().save_pretrained(folder / "tokenizer")
    index = json.loads((folder / "modular_model_index.json").read_text())
    index |= {"text_encoder": ["transformers", "Qwen3VL"], "tokenizer": ["transformers", "Qwen2"]}
    (folder / "modular_model_index.json").write_text(json.dumps(index))


def write_clip(folder):
    torch.manual_seed(0)
    small = _SMALL | {"num_hidden_layers": 1}
    # With an end id of 2, CLIP pools at the highest id, which padding does not change.
    text, vision = small | {"eos_token_id": 2}, small | {"image_size": 16, "patch_size": 8}
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision))
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    for part in (model, processor, tokenizer()):
        part.save_pretrained(folder)
    return model, processor


WRITERS = {"sd3": write_sd3, "qwen": write_qwen, "h3": write_h3}


def write_pipelines(root):
    for name, write in WRITERS.items():
        torch.manual_seed(0)
        write(root / name)
    return {name: root / name for name in WRITERS}


def settings_of(folder, **sections):
    """`folder` is named after its kind."""
    tree = {
        "output": folder / "run",
        "model": {"path": str(folder), "dtype": "float32"},
        "data": {"train": folder / "train.jsonl"},
        "flow": SIZES[folder.name] | {"steps": 5, "eval_steps": 3},
        "objective": {"max_gap": 1e-6},
        "train": {"lora": {"rank": 2, "alpha": 6}, "lr": 0.05},
    }
    return Settings.model_validate(tree | {k: tree.get(k, {}) | v for k, v in sections.items()})


def new_trainer(settings):
    if not torch.distributed.is_initialized():
        backend, store = "nccl" if DEVICE.type == "cuda" else "gloo", torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    return load_backend(settings.model).trainer(settings, DEVICE)


def spec_of(settings):
    own = {"flow": settings.flow, "lora": settings.train.lora, "seed": settings.seed}
    own |= {"takes_turns": settings.placement.take_turns, "refit": settings.refit}
    return EngineSpec(settings.model, settings.engine, DEVICE.type, True, 0, 0, **own)


def new_engine(settings):
    return load_backend(settings.model).engine(spec_of(settings))


async def publish(trainer, engine, step=0):
    await refit(engine, dict(trainer.weights()), Version(0, step))


def request_of(index, count=4, *, epoch=0):
    prompt = Prompt(index, {"prompt": PROMPTS[index % len(PROMPTS)]}, np.zeros(0, np.int32))
    return Request(prompt, sample_seeds(0, epoch, index, count), 0, 1, is_evaluation=epoch is None)


async def roll_out(engine, step=0, groups=3):
    """Groups of 4, for prompts of unequal length, with arbitrary rewards."""
    made = []
    for slot in range(groups):
        request = request_of(slot, epoch=step)
        scores = tuple(map(Score, np.random.default_rng(slot).random(4) * (slot + 1)))
        samples = tuple(await engine.generate(request))
        made.append(Group(step, slot, request.prompt, samples, scores))
    return made


def take_step(trainer, settings, groups):
    step = GrpoStep(trainer, settings.objective, 1, settings.train.updates)
    step.learn(groups)
    return step.finish()


def step_on_rank(out, settings, groups):
    """For `tests.support.ranks`. The second step's KL has a gradient."""
    out.mkdir(exist_ok=True)
    trainer = new_trainer(settings)
    metrics = [take_step(trainer, settings, groups) for _ in range(2)]
    held = sum(getattr(p, "_local_tensor", p).numel() for p in trainer._model.parameters())
    return metrics, copy_of(trainer.weights()), held
