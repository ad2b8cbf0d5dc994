import subprocess
import sys
from importlib.metadata import PackageNotFoundError

import pytest

import antiphon
from runtime.engines.megatron import needs
from runtime.errors import SettingsError
from tests.support.runs import write_recipe

READY = {"megatron-core": "0.21.0", "flash-attn-4": "4.0.0b33"}


@pytest.mark.parametrize(
    ("installed", "kind", "device", "reason"),
    [
        (READY | {"megatron-core": "0.19.2"}, "qwen3", "auto", "megatron-core 0.20.1 or later"),
        ({"megatron-core": "0.21.0"}, "qwen3", "auto", "flash-attn>=2.7.3 installed"),
        (READY | {"flash-attn-4": "4.0.0b19"}, "qwen3", "auto", "flash-attn-4>=4.0.0b20"),
        (READY, "higgs", "auto", "a text model"),
        (READY, "qwen3", "cpu", "a GPU and bfloat16"),
    ],
)
def test_what_it_needs_is_named_before_anything_starts(
    installed, kind, device, reason, models, tmp_path, monkeypatch
):
    def version(package):
        if package not in installed:
            raise PackageNotFoundError(package)
        return installed[package]

    monkeypatch.setattr(needs, "version", version)
    recipe = write_recipe(tmp_path, models[kind])
    with pytest.raises(SettingsError, match=reason):
        antiphon.check(recipe, "engine.kind=megatron-inference", f"device={device}")


@pytest.mark.slow
def test_it_matches_transformers_and_stamps_each_token_across_a_refit(tmp_path):
    check = [sys.executable, "-m", "tests.support.megatron_check"]
    subprocess.run([*check, tmp_path, "llama", "qwen3_moe"], check=True)
