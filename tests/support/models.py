"""Tiny real checkpoints, written by transformers, and transformers' own forward pass on them."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    PreTrainedTokenizerFast,
    Qwen3Config,
    Qwen3Model,
    Qwen3MoeConfig,
)

SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 128,
    "initializer_range": 0.15,
    "rms_norm_eps": 1e-4,
}
EXPERTS = {
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "norm_topk_prob": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
}
WORDS = [f"w{i}" for i in range(4, 24)]
TEMPLATE = "{{ bos_token }}{% for m in messages %} {{ m.content }}{% endfor %} w23"
AUDIO_TABLE = "tied.embedding.modality_embeddings.0.embedding.weight"
TEXT_TABLE = "tied.embedding.text_embedding.weight"


def word_tokenizer(specials):
    names = ["<pad>", "<eos>", "<bos>", "<unk>", *WORDS]
    tokenizer = Tokenizer(models.WordLevel({n: i for i, n in enumerate(names)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(specials)
    return tokenizer


def vary_norms(model):
    """Norms start at 1, which would hide one that is swapped or skipped."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)
    return model


def write_text(folder, kind="qwen3", seed=0, template=TEMPLATE, **overrides):
    torch.manual_seed(seed)
    settings = {**SHAPE, "vocab_size": 24, "eos_token_id": 1, "bos_token_id": 2}
    if kind == "qwen3":
        rope = {"rope_type": "default", "rope_theta": 1e6}
        settings |= {"tie_word_embeddings": True, "rope_parameters": rope}
        config = Qwen3Config(**settings | overrides)
    elif kind == "qwen3_moe":
        config = Qwen3MoeConfig(**settings | EXPERTS | overrides)
    else:
        rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0}
        rope |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
        settings |= {"tie_word_embeddings": False, "rope_parameters": rope}
        config = LlamaConfig(**settings | overrides)
    vary_norms(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return write_tokenizer(folder, template)


def write_tokenizer(folder, template, specials=()):
    words = word_tokenizer(["<pad>", "<eos>", "<bos>", *specials])
    words.post_processor = processors.TemplateProcessing("<bos> $A", special_tokens=[("<bos>", 2)])
    PreTrainedTokenizerFast(
        tokenizer_object=words,
        eos_token="<eos>",
        bos_token="<bos>",
        pad_token="<eos>",
        chat_template=template,
    ).save_pretrained(folder)
    return folder


def write_higgs(folder, seed=0, choices=10, cells=8, vocabulary=28, **audio):
    torch.manual_seed(seed)
    rope = {"rope_type": "default", "rope_theta": 1e6}
    text = Qwen3Config(
        **SHAPE, vocab_size=vocabulary, tie_word_embeddings=True, rope_parameters=rope
    )
    body = vary_norms(Qwen3Model(text)).state_dict()
    tensors = {
        TEXT_TABLE: body.pop("embed_tokens.weight"),
        AUDIO_TABLE: 0.15 * torch.randn(cells * choices, text.hidden_size),
        **{f"body.{name}": tensor for name, tensor in body.items()},
    }
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    config = {
        "model_type": "higgs_multimodal_qwen3",
        "text_config": text.to_dict() | {"rope_theta": None},
        "audio_encoder_config": {"num_codebooks": cells, "vocab_size": choices, **audio},
    }
    (folder / "config.json").write_text(json.dumps(config))
    word_tokenizer(["<|tts|>", "<|text|>", "<|audio|>", "<|ref_audio|>", "<|ref_text|>"]).save(
        str(folder / "tokenizer.json")
    )
    return folder


def write_omni(folder, seed=0):
    """The whole composite: thinker, towers, talker and vocoder. Its template is the processor's."""
    from transformers import Qwen3OmniMoeConfig, Qwen3OmniMoeForConditionalGeneration

    torch.manual_seed(seed)
    rope = EXPERTS["rope_parameters"] | {"mrope_section": [4, 2, 2], "interleaved": True}
    text = SHAPE | EXPERTS | {"vocab_size": 27, "rope_parameters": rope}
    audio = {"encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 8, "d_model": 8}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    config = Qwen3OmniMoeConfig(
        thinker_config={
            "text_config": text,
            "audio_config": audio | {"output_dim": 32, "downsample_hidden_size": 4},
            "vision_config": vision | {"out_hidden_size": 32, "deepstack_visual_indexes": [0]},
            **{f"{kind}_token_id": 24 + i for i, kind in enumerate(("audio", "image", "video"))},
        },
        talker_config={
            "text_config": text | {"num_hidden_layers": 1, "shared_expert_intermediate_size": 8},
            "code_predictor_config": SHAPE | {"vocab_size": 8, "num_code_groups": 2},
            "thinker_hidden_size": 32,
            "num_code_groups": 2,
            "spatial_merge_size": 2,
        },
        code2wav_config=SHAPE | {"codebook_size": 8, "num_quantizers": 2, "decoder_dim": 16},
    )
    model = Qwen3OmniMoeForConditionalGeneration(config)
    for parameter in model.parameters():  # transformers leaves some experts uninitialised.
        parameter.data.normal_(0, SHAPE["initializer_range"])
    vary_norms(model).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    return write_tokenizer(folder, None, ["<|audio_pad|>", "<|image_pad|>", "<|video_pad|>"])


WRITERS = {
    "qwen3": write_text,
    "llama": lambda folder, seed=0: write_text(folder, "llama", seed),
    "higgs": write_higgs,
}


class Reference:
    """Scores one whole sequence at a time, sharing no code with the runtime."""

    def __init__(self, folder):
        config = json.loads((folder / "config.json").read_text())
        self.audio = config.get("audio_encoder_config")
        if "thinker_config" in config:
            from transformers import Qwen3OmniMoeForConditionalGeneration

            self.whole = Qwen3OmniMoeForConditionalGeneration.from_pretrained(folder)
            self.model = self.whole.thinker
            return
        if self.audio is None:
            self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
            self.whole = self.model
            self.parameters = dict(self.model.named_parameters())
            return
        tensors = {}
        for file in folder.glob("*.safetensors"):
            tensors |= load_file(file)
        del config["text_config"]["rope_theta"]
        self.model = Qwen3Model(Qwen3Config(**config["text_config"]))
        self.table = torch.nn.Parameter(tensors.pop(AUDIO_TABLE))
        tensors["embed_tokens.weight"] = tensors.pop(TEXT_TABLE)
        self.model.load_state_dict({k.removeprefix("body."): v for k, v in tensors.items()})
        self.parameters = {f"body.{name}": p for name, p in self.model.named_parameters()}
        self.parameters[TEXT_TABLE] = self.parameters.pop("body.embed_tokens.weight")
        self.parameters[AUDIO_TABLE] = self.table

    def logprobs(self, prompt, actions, mask, temperature=1.0):
        prompt, actions = (torch.tensor(np.array(x), dtype=torch.long) for x in (prompt, actions))
        if self.audio is None:
            logits = self.model(torch.cat([prompt, actions[:-1, 0]])[None]).logits[0, :, None]
        else:
            tables = self.table.view(self.audio["num_codebooks"], self.audio["vocab_size"], -1)
            rows = sum(table[actions[:-1, c]] for c, table in enumerate(tables))
            inputs = torch.cat([self.model.embed_tokens(prompt), rows])
            hidden = self.model(inputs_embeds=inputs[None]).last_hidden_state[0]
            logits = torch.einsum("th,cvh->tcv", hidden, tables)
        cells = (logits[len(prompt) - 1 :] / temperature).log_softmax(-1)
        return (cells.gather(-1, actions[..., None])[..., 0] * torch.tensor(mask)).sum(-1)


def describe_real_thinker(folder):
    """Qwen3-Omni-30B-A3B's text config, in the published file's older keys. No weights."""
    rope = {"mrope_section": [24, 20, 20], "interleaved": True, "rope_type": "default"}
    text = {
        "model_type": "qwen3_omni_moe_text",
        "num_hidden_layers": 48,
        "hidden_size": 2048,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "shared_expert_intermediate_size": 0,
        "norm_topk_prob": True,
        "vocab_size": 152064,
        "max_position_embeddings": 65536,
        "rope_theta": 1000000,
        "rope_scaling": rope,
    }
    config = {"model_type": "qwen3_omni_moe", "thinker_config": {"text_config": text}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
