"""The figures of an evaluation, and `antiphon eval`."""

import shutil

import numpy as np
import pytest

import antiphon
from antiphon.prepare import fingerprints
from runtime.backends import load_backend
from runtime.errors import ModelError, RunFolderError, SettingsError
from runtime.evaluation import changes
from runtime.recipe import load_recipe
from runtime.rewards.combine import combine
from runtime.rewards.settings import WhisperSettings
from runtime.rewards.speech.error_rate import Script
from runtime.storage.run_folder import RunFolder
from runtime.summary import sample_lines, summarise
from runtime.training.packing import Branch, Tree
from runtime.training.sft import supervised_step
from runtime.trajectory import Group
from tests.support.models import write_text
from tests.support.parts import new_trainer, prompt_of
from tests.support.runs import lines, write_recipe
from tests.test_data import trajectory


def heard(*utterances):
    parts = [Script(text, language).score(said) for text, language, said in utterances]
    scores = combine([WhisperSettings()], [parts])
    return [Group(0, i, prompt_of(id=i), (trajectory(),), (s,)) for i, s in enumerate(scores)]


def test_error_rates_are_of_the_corpus_and_of_utterances_and_by_language():
    texts = ("red", "en"), ("red green blue", "en"), ("你好世界", "zh")
    before = heard(
        *((*t, s) for t, s in zip(texts, ("bed", "red green blue", "你好世间"), strict=True))
    )
    summary = summarise(before)
    assert summary["error_rate"] == 2 / 8 and summary["utterance_error_rate"] == 1.25 / 3
    assert (summary["error_rate/en"], summary["utterance_error_rate/en"]) == (1 / 4, 1 / 2)
    assert summary["error_rate/zh"] == 1 / 4
    after = heard(*((*text, text[0]) for text in texts))
    change = changes(list(sample_lines(before)), list(sample_lines(after)))
    assert change["error_rate_change"] == -2 / 8 and change["error_rate_change_high"] <= 0


def test_the_interval_is_of_paired_differences_and_leaves_out_failures():
    random = np.random.default_rng(0)
    difficulty, gain = random.normal(0, 10, 400), random.normal(0.1, 0.2, 400)

    def scored(rewards):
        return [{"prompt_id": i, "reward": reward} for i, reward in enumerate(rewards)]

    change = changes(scored([*difficulty, None]), scored([*(difficulty + gain), 1000]))
    margin = 1.96 * gain.std() / 20
    assert list(change.values()) == pytest.approx(
        gain.mean() + np.array([0, -1, 1]) * margin, abs=2e-3
    )


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    """Its one checkpoint has learnt to say "w5"."""
    folder = tmp_path_factory.mktemp("judged")
    settings = load_recipe(write_recipe(folder, models["llama"], data={"eval": "train.jsonl"}))
    trainer, said = new_trainer(models["llama"], lr=0.02), np.int32([[5], [1]])
    trees = [Tree(np.int32([2, 4 + i, 4, 23]), [Branch(said, said > 0)]) for i in range(8)]
    for _ in range(15):
        supervised_step(trainer, trees)
    inputs = fingerprints(settings, load_backend(settings.model))
    with RunFolder(settings.output).claim(settings, inputs) as own:
        trainer.save(draft := own.desk.begin_folder())
        own.commit_checkpoint(draft, 15, keep=1)
    return settings.output


def test_a_checkpoint_and_its_export_are_judged_alike_against_the_base(run, tmp_path):
    antiphon.export(run, tmp_path / "model")
    greedy = "eval.temperature=0"
    judged = antiphon.evaluate(run, greedy, output=tmp_path / "judged")
    assert judged["trained"]["reward"] == 1 > judged["base"]["reward"]
    assert judged["trained"]["step"] == 15 and judged["trained"]["reward_change_low"] > 0
    assert antiphon.evaluate(tmp_path / "model", greedy)["trained"] == judged["trained"]
    assert {s["text"] for s in lines(tmp_path / "judged/eval/step-000015", "samples")} == {"w5"}
    assert (tmp_path / "judged/report.html").exists() and not lines(run, "eval")
    assert judged["scoring"]["low_words"]["samples_per_second"] > 0
    with pytest.raises(SettingsError, match="never overwrites"):
        antiphon.evaluate(run, output=tmp_path / "judged")
    with pytest.raises(SettingsError, match=r"add data\.eval"):
        antiphon.evaluate(run, "data.eval=null")


def test_the_code_that_a_copied_run_names_runs_only_with_consent(run, tmp_path):
    copied = shutil.copytree(run, tmp_path / "copied")
    with pytest.raises(RunFolderError, match=r"rewards\.0\.function.*--trust"):
        antiphon.evaluate(copied)
    assert antiphon.evaluate(copied, trust=True)["trained"]["samples"] == 8
    antiphon.export(copied, tmp_path / "model")
    shutil.rmtree(copied)
    with pytest.raises(SettingsError, match="--recipe"):
        antiphon.evaluate(tmp_path / "model")
    assert antiphon.evaluate(tmp_path / "model", recipe=run.parent / "recipe.yaml")["trained"]
    with pytest.raises(ModelError, match="was not trained from"):
        other = f"model.path={write_text(tmp_path / 'other', 'llama', seed=1)}"
        antiphon.evaluate(tmp_path / "model", other, recipe=run.parent / "recipe.yaml")
    with pytest.raises(RunFolderError, match="not a run folder"):
        antiphon.evaluate(copied, recipe=run.parent / "recipe.yaml")
