import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from runtime.errors import DataError, ModelError, TrajectoryError
from runtime.families import load_family
from runtime.trajectory import Stop
from tests.support.models import TEMPLATE, write_text
from tests.support.parts import prompts_in, replay, tensors_of


def column(*tokens):
    return np.array(tokens, np.int32)[:, None]


def encode(family, prompt):
    return family.tokenize([family.prompt_text({"prompt": prompt})])[0]


def test_any_stop_id_finishes_and_is_trained(tmp_path):
    write_text(tmp_path, vocab_size=128)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 106]}))
    family = load_family(str(tmp_path))
    for last, expected in ((106, Stop.FINISHED), (1, Stop.FINISHED), (7, Stop.TRUNCATED)):
        mask, stop = replay(family, column(5, 6, last))
        assert (stop, mask.sum()) == (expected, 3)
    with pytest.raises(TrajectoryError, match="after its stop"):
        replay(family, column(5, 106, 7))
    render = family.renderer(torch.device("cpu"), random_weights=False)
    assert [out.text for out in render([column(5, 6, 1), column(5, 6, 7)])] == ["w5 w6", "w5 w6 w7"]


@pytest.mark.parametrize(("template", "ids"), [(TEMPLATE, [2, 4, 5, 23]), (None, [2, 4, 5])])
def test_a_prompt_has_one_bos_with_or_without_a_template(tmp_path, template, ids):
    assert encode(load_family(str(write_text(tmp_path, template=template))), "w4 w5") == ids


def test_chats_are_tokenised_as_transformers_does_for_a_real_model():
    family = load_family("HuggingFaceTB/SmolLM2-135M-Instruct")
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Wie spät?"}]
    stock = AutoTokenizer.from_pretrained(family.folder)
    for prompt, messages in ((chat, chat), ("Wie spät?", chat[1:])):
        expected = stock.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert encode(family, prompt) == expected


def test_a_chat_without_a_template_is_refused_by_line(tmp_path):
    family = load_family(str(write_text(tmp_path, template=None)))
    (tmp_path / "rows.jsonl").write_text('\n{"prompt": [{"role": "user", "content": "w4"}]}')
    with pytest.raises(DataError, match=r"rows\.jsonl, line 2: .* no chat template"):
        prompts_in(tmp_path / "rows.jsonl", family)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2'"),
        ({"hidden_size": "wide"}, "cannot read config.json"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"rope_parameters": None, "rope_theta": None}, "rope_theta"),
        ({"rope_parameters": {"rope_type": "dynamic", "rope_theta": 9, "factor": 2.0}}, "dynamic"),
    ],
)
def test_a_feature_that_would_be_ignored_is_refused(models, tmp_path, change, message):
    config = json.loads((models["qwen3"] / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | change))
    with pytest.raises(ModelError, match=message):
        load_family(str(tmp_path))


def test_a_tied_model_may_store_its_head_but_not_another_one(tmp_path):
    tensors = tensors_of(write_text(tmp_path))
    head = tensors["model.embed_tokens.weight"].clone()
    save_file(tensors | {"lm_head.weight": head}, tmp_path / "copy")
    save_file(tensors | {"lm_head.weight": head + 1}, tmp_path / "other")
    (tmp_path / "copy").replace(tmp_path / "model.safetensors")
    assert tensors_of(tmp_path).keys() == tensors.keys()
    (tmp_path / "other").replace(tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=r"lm_head\.weight differs"):
        tensors_of(tmp_path)
