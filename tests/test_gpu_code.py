"""What a CPU can prove of the code that only a GPU runs."""

import subprocess
import sys

import pytest
import torch

from runtime import devices
from tests import test_codec, test_engine, test_rewards_whisper, test_trainer
from tests.test_codec import stock_higgs  # noqa: F401
from tests.test_rewards_whisper import clips, mimi  # noqa: F401


def test_the_kernels_agree_with_the_cpu_path_in_tritons_interpreter(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    subprocess.run([sys.executable, "-m", "tests.support.kernel_check"], check=True)


@pytest.mark.slow
def test_the_kernels_compile_for_an_h100_without_a_warning_and_fit_it():
    command = [sys.executable, "-W", "error::UserWarning", "-m", "tests.support.kernel_build"]
    built = subprocess.check_output(command, text=True).split()
    assert {"_attend", "_project", "_cache", "_by_keys"} <= set(built)


@pytest.fixture
def traced(monkeypatch):
    """`fused` traces its functions whole, as it does on a GPU, and torch runs the graphs."""
    compile_ = torch.compile

    def trace(function=None, *, options=(), **settings):
        assert set(options) <= set(torch._inductor.list_options())
        return compile_(function, backend="aot_eager", **settings)

    monkeypatch.setattr(torch, "compile", trace)
    monkeypatch.setattr(devices, "_COMPILED_ON", "cpu")
    counts = torch._dynamo.utils.counters["stats"]
    before = counts["unique_graphs"]
    yield
    assert counts["unique_graphs"] > before


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests themselves compile there")
@pytest.mark.usefixtures("traced")
class TestTraced:
    async def test_engine(self, models, monkeypatch):
        check = test_engine.test_matches_transformers_while_groups_come_and_go
        await check(models["higgs"], monkeypatch)

    def test_trainer(self, models, monkeypatch):
        check = test_trainer.test_packed_gradient_equals_transformers_on_whole_rows
        check(models["qwen3"], "step", 4096, monkeypatch)

    def test_codec(self, stock_higgs, monkeypatch):  # noqa: F811
        monkeypatch.setattr("runtime.families.codec.has_fast_bfloat16", lambda _: False)
        test_codec.test_higgs_decodes_a_ragged_batch_as_the_stock_model_does_clip_by_clip(
            stock_higgs
        )

    def test_whisper(self, clips, monkeypatch):  # noqa: F811
        test_rewards_whisper.test_transcripts_equal_those_of_stock_generate(clips, monkeypatch)
