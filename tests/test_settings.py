import json
from pathlib import Path

import pytest

import antiphon
from antiphon.recipes import find_recipe
from benchmarks.workloads import WORKLOADS
from runtime.errors import SettingsError
from runtime.recipe import load_recipe
from scripts.settings_reference import PAGE, reference


def text(*overrides):
    return load_recipe(find_recipe("text"), overrides)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("rollout.top_k=50", "top_k=50 samples from another distribution"),
        ("rollout.top_p=0.9", "top_p=0.9 samples from another distribution"),
        ("rollout.repetition_penalty=1.1", "repetition_penalty=1.1 samples"),
        (
            "rollout.temprature=1",
            "rollout: unknown setting 'temprature'; did you mean 'temperature'",
        ),
        ("step=1", "did you mean 'steps'"),
        ("train.lr=nan", "train.lr='nan'"),
        ("rollout.temperature=0", "rollout.temperature='0': .* greater than 0"),
        ("train.updates=5", "train.updates=5 exceeds rollout.prompts=4"),
        ("rewards.3.weight=1", "no such setting or list entry"),
        ("rewards=[{kind: exact_match}, {kind: exact_match}]", "distinct names"),
        ("rewards=[oops", "not valid YAML"),
        ("steps", "key=value"),
    ],
)
def test_a_bad_setting_is_named(override, message):
    with pytest.raises(SettingsError, match=message):
        text(override)


def test_overrides_reach_any_setting_and_text_stays_text():
    settings = text(
        *("train.lr=1e-3", "rewards.0.weight=2", "data.eval=null", "deterministic=true"),
        *("train.betas=[0, 0.5]", "rollout.top_k=-1", "rollout.top_p=1", "output=007"),
    )
    assert (settings.train.lr, settings.train.betas) == (1e-3, (0, 0.5))
    assert (settings.rewards[0].weight, settings.data.eval) == (2, None)
    assert settings.deterministic and settings.output == Path.cwd() / "007"


@pytest.mark.parametrize(
    ("recipe", "override", "expected"),
    [
        ("h3-t2va", "train.lora=32", {"rank": 32, "alpha": 128}),
        ("video", "train.lora.alpha=4", {"rank": 8, "alpha": 4}),
        ("video", "train.lora={alpha: 64}", {"rank": 32, "alpha": 64}),
        ("text", "train.lora=true", {"rank": 16, "alpha": 32}),
        ("text", "train.lora=false", None),
    ],
)
def test_overriding_one_of_rank_and_alpha_keeps_the_other(recipe, override, expected):
    assert load_recipe(find_recipe(recipe), [override]).train.model_dump()["lora"] == expected


def test_a_repeated_key_is_refused_by_line(tmp_path):
    (tmp_path / "mine.yaml").write_text("train: {lr: 1}\nsteps: 1\ntrain: {updates: 2}\n")
    with pytest.raises(SettingsError, match="line 3 sets 'train' again"):
        load_recipe(tmp_path / "mine.yaml")


def test_inputs_are_relative_to_the_recipe_and_overrides_to_the_current_folder(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "mine.yaml").write_text(
        "\ufeffmodel: {path: base}\r\ndata: {train: a.jsonl}\r\n"
        "rewards: [{kind: python, function: 'r.py:f'}]\r\n"
    )
    settings = load_recipe(tmp_path / "mine.yaml", ["data.eval=b.jsonl"])
    assert settings.model.path == str(tmp_path / "base")
    assert (settings.data.train, settings.data.eval) == (
        tmp_path / "a.jsonl",
        Path.cwd() / "b.jsonl",
    )
    assert settings.rewards[0].function == f"{tmp_path}/r.py:f"
    assert settings.output == Path.cwd() / "runs/mine"


@pytest.mark.parametrize(("recipe", "prompts"), [("speech", 48), ("text", 160)])
def test_the_laptop_recipes_check_and_hold_their_evaluation_out(recipe, prompts):
    report = antiphon.check(recipe, "device=cpu")
    assert report["prompts"] == prompts and report["placement"]["gpus"] == 0
    data = load_recipe(find_recipe(recipe)).data
    assert not set(data.train.read_text().splitlines()) & set(data.eval.read_text().splitlines())


def test_a_reward_for_another_medium_is_refused():
    with pytest.raises(SettingsError, match=r"scores text, .* makes audio"):
        antiphon.check("speech", "rewards=[{kind: exact_match}]")


@pytest.mark.parametrize(("workload", "tokens"), [("text", 512), ("speech", 35)])
def test_the_benchmarks_workloads_are_valid_recipes(tmp_path, workload, tokens):
    recipe = WORKLOADS[workload](tmp_path, {"vocab_size": 500}, None)
    recipe["rewards"] = recipe["rewards"][-1:]
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    assert antiphon.check(tmp_path / "recipe.yaml")["longest_prompt_tokens"] == tokens


def test_the_settings_page_is_current():
    assert PAGE.read_text() == reference(), "run `python scripts/settings_reference.py`"
