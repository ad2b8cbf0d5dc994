"""What a server does behind its HTTP layer, on a tiny transformers model. It runs in a subprocess.

Like the real ones it has one thread for everything, skips names that it does not know, and holds
fused tensors. Higgs' sampler, trace, name mapping and the checker are SGLang-Omni's own.
"""

import re
import sys
import time
import types
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.distributed import distributed_c10d as c10d

from tests.support.models import AUDIO_TABLE, TEXT_TABLE, Reference

ORACLES = Path(sys.prefix) / "oracles"
sys.path.append(str(ORACLES))
for name, offers in {
    "torchaudio": {},
    "sglang": {},
    "sglang.utils": {"LazyImport": lambda *_: None},
    "sglang.srt.layers.sampler": {"multinomial_with_seed": None},
    "sglang_omni.platforms": {"current_platform": types.SimpleNamespace(device_type="cpu")},
    "sglang_omni.preprocessing.audio": {"AudioMediaIO": None},
    "sglang_omni.preprocessing.base": {"is_url": None},
    "sglang_omni.preprocessing.resource_connector": {"global_http_connection": None},
    "sglang_omni.models.higgs_tts.audio_codec": {"HiggsAudioCodec": None},
    "sglang_omni.models.higgs_tts.reset_kernels": {"reset_sampler_row": lambda *_: False},
    "sglang_omni.models.higgs_tts": {"__path__": [f"{ORACLES}/sglang_omni/models/higgs_tts"]},
    "sglang_omni.model_runner": {"__path__": [f"{ORACLES}/sglang_omni/model_runner"]},
}.items():
    if name == "sglang_omni.platforms":
        import sglang_omni.serve.openai_api  # noqa: F401 (it needs the real ones of the rest)
    sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[name]).update(offers)

from sglang_omni.model_runner.weight_checker import StrictWeightChecker  # noqa: E402
from sglang_omni.models.higgs_tts import rollout_trace, sampler, utils, weight_loader  # noqa: E402

MAPPER = weight_loader.DiscreteWeightMapper(
    {TEXT_TABLE[:-6]: "backbone.model.embed_tokens.", "body.": "backbone.model."}
)


class Stage:
    def __init__(self, folder):
        self.folder, self.groups, self.faults = Path(folder), {}, {}
        self.tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json"))
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        self.restart()

    def restart(self):
        for group in self.groups.values():
            dist.destroy_process_group(group)
        self.reference, self.groups = Reference(self.folder), {}
        for parameter in self.reference.parameters.values():
            parameter.requires_grad_(False)
        self.version, self.is_paused = "default", False

    def speak(self, text, params):
        reference, audio = self.reference, self.reference.audio
        cells, choices = audio["num_codebooks"], audio["vocab_size"]
        ids = self.tokenizer.encode(f"<|tts|> <|text|> {text} <|audio|>").ids
        inputs = reference.model.embed_tokens(torch.tensor(ids))
        tables = reference.parameters[AUDIO_TABLE].view(cells, choices, -1)
        state, rows, logprobs = sampler.HiggsSamplerState(cells), [], []
        temperature = params.get("temperature", 1.0)
        torch.manual_seed(params["seed"])
        while not state.generation_done and len(rows) < params["max_new_tokens"]:
            logits = tables @ reference.model(inputs_embeds=inputs[None]).last_hidden_state[0, -1]
            row = sampler.step(
                logits, state, temperature=temperature, boc_id=choices - 2, eoc_id=choices - 1
            )
            heat = torch.tensor([temperature])
            logprobs += sampler.selected_token_logprobs(logits[None], row[None], temperature=heat)
            rows.append(row)
            inputs = torch.cat([inputs, tables[range(cells), row].sum(0, keepdim=True)])
        utils.delay_pattern_action_mask.__kwdefaults__["eoc_id"] = choices - 1
        trace = rollout_trace.build_omni_rollout_trace(
            torch.stack(rows),
            num_codebooks=cells,
            codebook_vocab_size=choices,
            delayed_logprobs=torch.stack(logprobs),
        )
        # No codec is this small, so a frame sounds as its first code. A short sample is silent.
        levels = torch.stack(rows)[: max(len(rows) - cells + 1, 0), 0] / choices
        waveform = np.repeat(levels.numpy(), 960)
        return {
            "audio_waveform": waveform.tobytes(),
            "audio_waveform_shape": list(waveform.shape),
            "audio_waveform_dtype": "float32",
            "sample_rate": 24_000,
            "omni_rollout": trace,
            "usage": {"prompt_tokens": len(ids), "completion_tokens": len(rows)},
        }

    def write(self, prompt, params):
        torch.manual_seed(params["seed"])
        ids, chosen, temperature = list(prompt), [], params.get("temperature", 0.0)
        stops = [] if params.get("ignore_eos") else [1, *params["stop_token_ids"]]
        while len(chosen) < params["max_new_tokens"] and not (chosen and ids[-1] in stops):
            logits = self.reference.model(torch.tensor([ids])).logits[0, -1]
            logprobs = (logits / (temperature or 1)).log_softmax(-1)
            ids.append(int(logprobs.exp().multinomial(1) if temperature else logits.argmax()))
            chosen.append([float(logprobs[ids[-1]]), ids[-1]])
        return {
            "text": "",
            "output_token_logprobs": chosen,
            "finish_reason": "stop" if ids[-1] in stops else "length",
            "weight_version": self.version,
            "usage": {"prompt_tokens": len(prompt), "completion_tokens": len(chosen)},
        }

    def model_info(self, _):
        told = self.faults.get("descriptor")
        info = {"tp_size": 1, "weight_version": self.version, "engine_paused": self.is_paused}
        return info | ({"distributed_weight_update": told} if told else {})

    def init_weights_update_group(self, given):
        time.sleep(self.faults.get("block", 0))
        name, rank, ranks = given["group_name"], given["rank_offset"], given["world_size"]
        url = f"tcp://{given['master_address']}:{given['master_port']}"
        store = dist.PrefixStore(name, next(dist.rendezvous(url, rank, ranks))[0])
        self.groups[name], _ = c10d._new_process_group_helper(
            ranks, rank, [], dist.Backend(given["backend"]), store, name, timeout=store.timeout
        )
        c10d._world.pg_group_ranks[self.groups[name]] = {i: i for i in range(ranks)}

    def destroy_weights_update_group(self, given):
        dist.destroy_process_group(self.groups.pop(given["group_name"]))

    def update_weights_from_distributed(self, given):
        tensors = {}
        for name, dtype, shape in zip(
            given["names"], given["dtypes"], given["shapes"], strict=True
        ):
            tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype))
            dist.broadcast(tensors[name], 0, self.groups[given["group_name"]])
        self._load(tensors, given)

    def update_weights_from_disk(self, given):
        if not (files := list(Path(given["model_path"]).glob("*.safetensors"))):
            raise RuntimeError("Cannot find any model weights")
        self._load({k: v for file in files for k, v in load_file(file).items()}, given)

    def weights_checker(self, given):
        return StrictWeightChecker(types.SimpleNamespace(model=self)).run(given["action"])

    def named_parameters(self):
        fused = {}
        for name, tensor in self.reference.parameters.items():
            held = re.sub("[qkv]_proj", "qkv_proj", MAPPER.map(name))
            fused.setdefault(re.sub("(gate|up)_proj", "gate_up_proj", held), []).append(tensor)
        return [(n, torch.cat(parts)) for n, parts in fused.items() if n != self.faults.get("lack")]

    def _load(self, tensors, given):
        for name, tensor in tensors.items():
            if name in self.reference.parameters and name != self.faults.get("skip"):
                self.reference.parameters[name].copy_(tensor)
        self.version = given.get("weight_version") or self.version
