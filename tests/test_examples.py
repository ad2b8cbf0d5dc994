"""The Python API, as the examples use it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboardX.proto.event_pb2 import Event
from transformers import AutoModelForCausalLM, MistralConfig

import antiphon
from examples import brevity
from tests.support.models import SHAPE, TEMPLATE, Reference, vary_norms, write_tokenizer
from tests.support.runs import lines

FAMILY = f"model.family={Path(brevity.__file__).with_name('mistral.py')}:Mistral"


def write_mistral(folder, window=None):
    torch.manual_seed(0)
    config = MistralConfig(**SHAPE, vocab_size=24, eos_token_id=1, sliding_window=window)
    vary_norms(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    return write_tokenizer(folder, TEMPLATE)


def scalars(folder):
    """Reads TensorBoard's records: a length, its checksum, an event, and its checksum."""
    (file,) = folder.iterdir()
    content = file.read_bytes()
    while content:
        end = 12 + int.from_bytes(content[:8], "little")
        event, content = Event.FromString(content[12:end]), content[end + 4 :]
        yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)


def test_an_unknown_architecture_points_to_a_family_of_ones_own(tmp_path):
    model = f"model.path={write_mistral(tmp_path, window=8)}"
    with pytest.raises(antiphon.AntiphonError, match=r"model_type 'mistral'.*model\.family"):
        antiphon.check("text", model)
    with pytest.raises(antiphon.AntiphonError, match="sliding window"):
        antiphon.check("text", model, FAMILY)


def test_own_texts_reward_and_family_give_a_model_that_transformers_loads(
    cluster, tmp_path, monkeypatch, capsys
):
    for name in ("MODE", "DIR", "CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", "offline" if name == "MODE" else str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    base, run, texts = write_mistral(tmp_path / "base"), tmp_path / "run", tmp_path / "texts.txt"
    texts.write_text("".join(f"w{4 + i % 20} w{4 + i // 20}\n" for i in range(40)))
    settings = "train.lr=0.004", "eval.every=7", "eval.samples=4", "rollout.max_length=8"
    trackers = "log.tensorboard=true", "log.wandb=tests", "checkpoint.minutes=0.0001"
    model = brevity.main(texts, texts, run, f"model.path={base}", FAMILY, *settings, *trackers)

    metrics, evaluations = lines(run, "metrics"), lines(run, "eval")
    best = max(evaluations, key=lambda line: line["reward"])
    assert json.loads((model / "antiphon.json").read_text())["step"] == best["step"]
    printed = float(capsys.readouterr().out.split()[1].rstrip(","))
    assert best["reward_change_low"] > 0 and printed == pytest.approx(best["reward"], abs=0.03)
    assert all(line["checkpoint_seconds"] for line in metrics[1:])
    assert max(line["logprob_gap_max"] for line in metrics) < 1e-4
    prompts, ends = torch.tensor([[2, 4, 4, 23]] * 200), []
    for folder in (base, model):
        said = Reference(folder).model.generate(prompts, do_sample=True, max_new_tokens=8)
        ends.append((said == 1).any(dim=1).float().mean())
    assert ends[0] < ends[1] - 0.2
    shown = [value for tag, _, value in scalars(run / "tensorboard") if tag == "train/reward"]
    np.testing.assert_allclose(shown, [line["reward"] for line in metrics], rtol=1e-6)
    (logged,) = run.glob("wandb/offline-run-*/*.wandb")
    assert b"eval/reward_change" in logged.read_bytes()
