import io
import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import antiphon
from antiphon.prepare import fingerprints
from runtime.backends import load_backend
from runtime.errors import ModelError, RunFolderError, SettingsError
from runtime.export import export
from runtime.recipe import load_recipe
from runtime.storage.run_folder import RunFolder
from runtime.training.sft import supervised_step
from tests.support.models import Reference, write_higgs, write_omni, write_text
from tests.support.parts import assert_same_tensors, copy_of, new_trainer, recorded_groups
from tests.support.runs import lines, write_recipe
from tests.test_trainer import trees_of


class Run:
    """A run folder as training leaves it, with a checkpoint after each step."""

    def __init__(self, folder, model, steps=1, lora=None, lr=0.02, dtype=torch.float32):
        settings = load_recipe(write_recipe(folder, model, train={"lora": lora}))
        self.trainer, self.path = new_trainer(model, lora=lora, lr=lr, dtype=dtype), settings.output
        self.folder, self.weights = RunFolder(self.path), {}
        reference = Reference(model) if dtype == torch.float32 else None
        self.trees = trees_of(recorded_groups(model, reference)) if reference else []
        with self.folder.claim(settings, fingerprints(settings, load_backend(settings.model))):
            for step in range(1, steps + 1):
                if self.trees:
                    supervised_step(self.trainer, self.trees)
                self.trainer.save(partial := self.folder.desk.begin_folder())
                self.folder.commit_checkpoint(partial, step, keep=3)
                self.weights[step] = copy_of(self.trainer.weights())

    def gap(self, reference):
        (pack,) = self.trainer.pack(self.trees[:1])
        prompt = self.trees[0].prompt
        theirs = torch.cat([reference.logprobs(prompt, b.actions, b.mask) for b in pack.branches])
        return (self.trainer.logprobs([pack], 1.0)[0].cpu() - theirs).abs().max()


def stored_in(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    return write_omni(tmp_path_factory.mktemp("omni"))


@pytest.mark.parametrize("lora", [None, 4])
def test_the_stock_library_loads_an_export_that_matches_the_trainer(model, lora, tmp_path):
    run = Run(tmp_path, model, lora=lora)
    export(run.path, tmp_path / "out")
    assert run.gap(Reference(tmp_path / "out")) < 1e-4 < 0.1 < run.gap(Reference(model))
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (model / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("name", ["qwen3", "omni"])
def test_peft_loads_an_adapter_that_matches_the_trainer(name, models, omni, tmp_path):
    model = models.get(name, omni)
    run, reference = Run(tmp_path, model, lora=4), Reference(model)
    export(run.path, tmp_path / "out", adapter=True)
    assert run.gap(reference) > 0.1
    PeftModel.from_pretrained(reference.whole, tmp_path / "out", torch_device="cpu")
    assert run.gap(reference) < 1e-4


def test_an_export_has_every_template_and_opens_for_others_and_by_its_folder(models, tmp_path):
    model = shutil.copytree(models["qwen3"], tmp_path / "model")
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = templates = {"default": "plain", "tool_use": "with tools"}
    tokenizer.save_pretrained(model)
    run = Run(tmp_path, model, lora=4)
    export(run.path, tmp_path / "out")
    export(run.path, tmp_path / "out-adapter", adapter=True)
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == templates
    assert len({file.stat().st_mode for file in tmp_path.glob("out*/*.*")}) == 1
    loaded = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out-adapter")
    assert loaded.peft_config["default"].r == 4


def test_the_thinker_exports_as_the_composite_or_alone(omni, tmp_path):
    run = Run(tmp_path, omni)
    export(run.path, tmp_path / "composite")
    export(run.path, tmp_path / "alone", standalone=True)
    assert run.gap(Reference(tmp_path / "composite")) < 1e-4
    assert any(name.startswith("talker.") for name in stored_in(omni))
    assert_same_tensors(stored_in(tmp_path / "composite"), stored_in(omni) | run.weights[1], 0)
    alone, problems = AutoModelForCausalLM.from_pretrained(
        tmp_path / "alone", output_loading_info=True
    )
    assert type(alone).__name__ == "Qwen3MoeForCausalLM" and not any(problems.values())
    assert run.gap(Reference(tmp_path / "alone")) < 1e-4
    assert AutoTokenizer.from_pretrained(tmp_path / "alone").chat_template


def test_untrained_bfloat16_higgs_comes_back_bit_for_bit_with_its_codec(tmp_path):
    model = write_higgs(tmp_path / "model")
    tensors = {name: tensor.bfloat16() for name, tensor in stored_in(model).items()}
    tensors["tied.embedding.modality_embeddings.0.model.fc.weight"] = torch.randn(3, 3)
    save_file(tensors, model / "model.safetensors")
    export(Run(tmp_path, model, dtype=torch.bfloat16).path, tmp_path / "out")
    exported = stored_in(tmp_path / "out")
    assert {n: t.dtype for n, t in exported.items()} == {n: t.dtype for n, t in tensors.items()}
    assert_same_tensors(exported, tensors, 0)


@pytest.mark.parametrize("lora", [None, 4])
def test_an_fp32_run_from_a_bfloat16_base_keeps_its_small_updates(lora, tmp_path):
    model = write_text(tmp_path / "model")
    save_file({n: t.bfloat16() for n, t in stored_in(model).items()}, model / "model.safetensors")
    run = Run(tmp_path, model, lora=lora)
    export(run.path, tmp_path / "out")
    assert_same_tensors(stored_in(tmp_path / "out"), run.weights[1], 1e-6 if lora else 0)


def test_best_is_the_kept_checkpoint_with_the_highest_held_out_reward(models, tmp_path):
    run = Run(tmp_path, models["llama"], steps=4)
    assert export(run.path, tmp_path / "unevaluated") == 4
    rewards = enumerate([0.0, 0.9, 0.2, 0.5, 0.4])
    run.folder.evaluations.append({"step": step, "reward": reward} for step, reward in rewards)
    for choice, step in (("best", 3), ("last", 4), (2, 2)):
        assert export(run.path, tmp_path / str(choice), choice) == step
        assert_same_tensors(stored_in(tmp_path / str(choice)), run.weights[step], 0)
    with pytest.raises(SettingsError, match="no checkpoint 1; choose best, last or one of 2, 3, 4"):
        export(run.path, tmp_path / "pruned", 1)


def test_a_refused_export_writes_nothing(tmp_path):
    model = write_text(tmp_path / "model")
    run, out = Run(tmp_path, model), tmp_path / "out"
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(SettingsError, match="never overwrites"):
        export(run.path, model)
    with pytest.raises(SettingsError, match=r"without train\.lora"):
        export(run.path, out, adapter=True)
    with pytest.raises(SettingsError, match="not a composite"):
        export(run.path, out, standalone=True)
    with pytest.raises(RunFolderError, match="not a run folder"):
        export(model, out)
    for file in run.folder.checkpoint(1).glob("*.distcp"):
        file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(RunFolderError, match="is truncated or corrupt"):
        export(run.path, out)
    write_text(model, seed=1)
    with pytest.raises(ModelError, match="has changed since the run"):
        export(run.path, out)
    assert sorted(tmp_path.rglob("*")) == before


class Canary:
    """Unpickling it makes a file."""

    def __init__(self, file):
        self.file = str(file)

    def __reduce__(self):
        return io.open, (self.file, "w")


@pytest.mark.parametrize("where", ["index", "tensor"])
def test_no_code_in_a_checkpoint_runs(where, models, tmp_path):
    run, canary = Run(tmp_path, models["qwen3"]), tmp_path / "canary"
    pickle.loads(pickle.dumps(Canary(canary))).close()
    canary.unlink()
    folder = run.folder.checkpoint(1)
    index = Canary(canary)
    if where == "tensor":
        torch.save(Canary(canary), folder / "canary")
        index = pickle.loads((folder / ".metadata").read_bytes())
        for place in index.storage_data.values():
            place.relative_path, place.offset, place.length = "canary", 0, 10**6
    (folder / ".metadata").write_bytes(pickle.dumps(index))
    (folder / "checkpoint.json").write_text('{"format": 1, "step": 1, "crc32": {}}')
    with pytest.raises(RunFolderError, match="cannot read"):
        export(run.path, tmp_path / "out")
    with pytest.raises(RunFolderError, match="cannot read"):
        run.trainer.load(folder, 1)
    assert not canary.exists()


def test_no_code_in_a_model_folder_runs(models, tmp_path):
    model, canary = Path(shutil.copytree(models["qwen3"], tmp_path / "model")), tmp_path / "canary"
    run_me = f"open({str(canary)!r}, 'w').close()\n"
    (model / "custom.py").write_text(run_me)
    config = json.loads((model / "tokenizer_config.json").read_text())
    config["auto_map"] = {"AutoTokenizer": ["custom.Words", None]}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    run = Run(tmp_path, model)
    run.trainer.spec.family.tokenize(["w4"])
    export(run.path, tmp_path / "out")
    assert not canary.exists() and not (tmp_path / "out/custom.py").exists()


def test_a_composite_trains_on_two_ranks_resumes_on_one_and_exports(cluster, omni, tmp_path):
    rows = (json.dumps({"prompt": f"w{i}", "completion": "w5 w6"}) + "\n" for i in range(4, 8))
    (tmp_path / "sft.jsonl").write_text("".join(rows))
    warm_up = {"data": "sft.jsonl", "steps": 2, "batch": 4}
    recipe = write_recipe(tmp_path, omni, steps=2, sft=warm_up)
    run = antiphon.train(recipe, "train.parallel.tensor=2")
    antiphon.train(recipe, "steps=3")
    metrics = lines(run, "metrics")
    assert [line["step"] for line in metrics] == [0, 1, 2]
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in metrics)
    assert export(run, tmp_path / "out") == 3
    before, after = stored_in(omni), stored_in(tmp_path / "out")
    assert before.keys() == after.keys()
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert {name.split(".")[1] for name in changed} == {"model", "lm_head"}
