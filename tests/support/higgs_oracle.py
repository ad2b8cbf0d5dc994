"""Runs sglang-omni's own Higgs functions on the JSON cases read from standard input.

Its package imports a whole serving stack, so the few modules are loaded with that stubbed out.
"""

import json
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import torch
from transformers import PreTrainedTokenizerFast

ROOT = Path(sys.prefix, "oracles", "sglang_omni")
HIGGS = "sglang_omni.models.higgs_tts"
for name, names in {
    "sglang_omni": {"__path__": [str(ROOT)]},
    "sglang_omni.models": {"__path__": []},
    "sglang_omni.utils": {"__path__": [str(ROOT / "utils")]},
    HIGGS: {"__path__": [str(ROOT / "models/higgs_tts")]},
    f"{HIGGS}.audio_codec": {"HiggsAudioCodec": None},
    f"{HIGGS}.reset_kernels": {"reset_sampler_row": lambda *_: False},
    "sglang_omni.preprocessing.audio": {"AudioMediaIO": None},
    "sglang_omni.preprocessing.base": {"is_url": None},
    "sglang_omni.preprocessing.resource_connector": {"global_http_connection": None},
    "sglang_omni.platforms": {"current_platform": SimpleNamespace(device_type="cpu")},
    "sglang.srt.layers.sampler": {"multinomial_with_seed": None},
}.items():
    sys.modules[name] = ModuleType(name)
    vars(sys.modules[name]).update(names)

from sglang_omni.models.higgs_tts import sampler, text_tokenizer, utils  # noqa: E402
from sglang_omni.utils.codec_delay import reverse_delay_pattern  # noqa: E402


def sample(draws):
    """Gives the sampler logits that force each draw, and records what it makes of them."""
    state, rows = sampler.HiggsSamplerState(num_codebooks=8), []
    for draw in torch.tensor(draws):
        if not state.generation_done:
            rows.append(sampler.step(1e4 * torch.nn.functional.one_hot(draw, 1026).float(), state))
    rows = torch.stack(rows)
    return {
        "rows": rows.tolist(),
        "finished": state.generation_done,
        "content": utils.delay_pattern_action_mask(rows).tolist(),
        "frames": reverse_delay_pattern(rows).tolist() if len(rows) >= 8 else [],
    }


cases = json.load(sys.stdin)
adapter = text_tokenizer.HiggsTokenizerAdapter(
    PreTrainedTokenizerFast(tokenizer_file=cases["tokenizer"])
)
results = {
    "samples": list(map(sample, cases["draws"])),
    "delayed": utils.apply_delay_pattern(torch.tensor(cases["frames"])).tolist(),
    "prompts": [adapter.build_prompt(**prompt) for prompt in cases["prompts"]],
}
json.dump(results, sys.stdout)
