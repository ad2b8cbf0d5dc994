import json

import pytest

import antiphon
from antiphon.recipes import find_recipe
from benchmarks import workloads
from runtime.errors import SettingsError
from runtime.families import load_family
from runtime.memory import GIB, estimate_memory
from runtime.recipe import load_recipe
from runtime.training.layout import check_layout
from tests.support.models import describe_real_thinker, write_higgs, write_omni
from tests.support.parts import new_trainer
from tests.support.runs import write_recipe

H100, H200 = 79.6, 140.4


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    speech = tmp_path_factory.mktemp("speech")
    workloads.speech(speech, {}, 1)
    thinker = describe_real_thinker(tmp_path_factory.mktemp("thinker"))
    return {"higgs-4b": speech / "model", "qwen3-omni-thinker": thinker}


def estimate(recipe, model, gpu, *overrides):
    settings, family = load_recipe(find_recipe(recipe), overrides), load_family(str(model))
    check_layout(family.backbone, settings.train.parallel)
    return estimate_memory(settings, family, 512, gpu)


@pytest.mark.parametrize(
    ("name", "prompt", "tokens", "peak"), [("text", 512, 8192, 68.3), ("speech", 35, 5120, 118.9)]
)
def test_the_benchmarks_are_estimated_near_their_measured_peaks(
    name, prompt, tokens, peak, tmp_path
):
    (tmp_path / "recipe.yaml").write_text(json.dumps(workloads.WORKLOADS[name](tmp_path, {}, 1)))
    settings = load_recipe(tmp_path / "recipe.yaml", [f"train.tokens_per_microbatch={tokens}"])
    family = load_family(str(tmp_path / "model"))
    assert estimate_memory(settings, family, prompt, H200).total == pytest.approx(peak, rel=0.05)


@pytest.mark.parametrize("lora", [None, 4])
def test_weights_and_gradients_are_what_the_trainer_holds(model, lora, tmp_path):
    recipe = write_recipe(tmp_path, model, train={"lora": lora})
    parts = estimate(recipe, model, H100, "model.dtype=float32").parts
    parameters = list(new_trainer(model, lora=lora).model.parameters())
    assert parts["weights"] * GIB == sum(p.nbytes for p in parameters)
    assert parts["gradients"] * GIB == sum(
        p.main_grad.nbytes for p in parameters if p.requires_grad
    )


@pytest.mark.parametrize("recipe", ["higgs-4b", "qwen3-omni-thinker"])
def test_a_real_recipe_fits_an_h200_and_its_advice_makes_it_fit_an_h100(real, recipe):
    assert estimate(recipe, real[recipe], H200).describe()["fits"]
    changes = []
    while advice := estimate(recipe, real[recipe], H100, *changes).advice:
        changes.append(advice[0].split(":")[0].split()[0])
        assert len(changes) <= 2
    assert changes


@pytest.mark.parametrize(
    ("recipe", "placement"), [("higgs-4b", "separate_nodes"), ("qwen3-omni-thinker", "take_turns")]
)
def test_all_advice_is_accepted_and_an_engine_elsewhere_takes_no_room(real, recipe, placement):
    given = recipe, real[recipe], 20, f"placement.{placement}=true"
    first = estimate(*given)
    assert first.advice and (first.parts["engine"] == 0) == (placement == "separate_nodes")
    for line in first.advice:
        assert estimate(*given, line.split(":")[0].split()[0]).total < first.total


def test_an_engine_that_its_own_gpu_or_its_share_cannot_hold_does_not_fit(real):
    def fits(*given):
        return not estimate("qwen3-omni-thinker", real["qwen3-omni-thinker"], *given).advice

    assert fits(H100, "engine.gpus=1") and not fits(44, "engine.gpus=1")
    assert not fits(H100, "engine.gpus=1", "engine.cache_tokens=500000")
    server = "engine.kind=sglang-omni", "engine.python=python"
    assert fits(H200, *server, "engine.args=[--mem-fraction-static, 0.5]")
    assert not fits(H200, *server, "engine.args=[--mem-fraction-static=0.9]")
    assert fits(44, *server, "engine.gpus=2") and not fits(H200, *server)


def test_the_real_recipes_accept_their_own_data(tmp_path):
    thinker = [f"model.path={write_omni(tmp_path / 'omni')}", "rollout.max_length=8"]
    assert antiphon.check("qwen3-omni-thinker", *thinker, "device=cpu")["prompts"] == 32
    with pytest.raises(SettingsError, match="use sglang-omni"):
        antiphon.check("qwen3-omni-thinker", *thinker, "engine={kind: sglang, python: python}")
    higgs = [f"model.path={write_higgs(tmp_path / 'higgs')}", "rollout.max_length=8"]
    assert (
        antiphon.check("higgs-4b", *higgs, "rewards.0.model=openai/whisper-tiny")["prompts"] == 16
    )
