"""Each layout resumes one rank's checkpoint and takes a step, which must equal that rank's own."""

import functools
import math

import pytest
import torch

from runtime.config.train import ParallelSettings
from runtime.errors import SettingsError
from runtime.families import load_family
from runtime.families.lora import adapters
from runtime.training.layout import check_layout
from runtime.training.stored import MOMENTS, UPDATES, WEIGHTS, StoredState
from tests.support import ranks
from tests.support.models import Reference, write_higgs, write_text
from tests.support.parts import assert_same_tensors, new_trainer, recorded_groups, tensors_of

pytestmark = pytest.mark.slow

# Vocabularies are odd, so that tensor ranks must pad them.
MODELS = {
    "tied": lambda folder: write_text(folder, vocab_size=25),
    "untied": lambda folder: write_text(folder, "llama", vocab_size=25, num_hidden_layers=4),
    "higgs": lambda folder: write_higgs(folder, choices=9, cells=3, vocabulary=29),
    "moe": lambda folder: write_text(folder, "qwen3_moe", vocab_size=25),
}
OPTIONS = {
    "lora": {"lora": 4},
    "recompute": {"recompute": True},
    "bf16": {"dtype": torch.bfloat16},
}
CASES = {
    "tensor2": "tied untied higgs moe higgs+lora+recompute tied+lora+bf16",
    "pipeline2": "tied higgs moe tied+lora+recompute",
    "context2": "tied higgs moe higgs+lora",
    "expert2": "moe moe+recompute moe+lora moe+bf16",
    "data2": "tied higgs moe tied+lora higgs+bf16",
    "tensor2-pipeline2": "tied higgs moe higgs+lora",
    "tensor2-expert2": "moe moe+lora+recompute",
    "tensor2-context2": "higgs+recompute moe",
    "pipeline2-data2": "higgs",
    "expert2-data2": "moe",
    "pipeline2-expert2": "moe",
    "context2-expert2": "moe",
    "context4": "tied",
    "pipeline4": "untied",
}
NAMES = [
    f"{layout}:{variant}" for layout, variants in CASES.items() for variant in variants.split()
]


def layout_of(name):
    return {axis[:-1]: int(axis[-1]) for axis in name.partition(":")[0].split("-")}


def size_of(name):
    return math.prod(layout_of(name).values())


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    """For a variant: the options that repeat a step, and the folder and result of one rank's."""

    @functools.cache
    def inputs(kind):
        model = MODELS[kind](tmp_path_factory.mktemp(kind))
        return model, recorded_groups(model, Reference(model))

    @functools.cache
    def run(variant):
        kind, *flags = variant.split("+")
        (model, groups), out = inputs(kind), tmp_path_factory.mktemp("single")
        options = {key: value for flag in flags for key, value in OPTIONS[flag].items()}
        trainer = new_trainer(model, keep_reference=True, **ranks.ADAM, **options)
        ranks.take_step(trainer, [groups], out / "first")
        options |= {"model": model, "groups": groups, "checkpoint": out / "first"}
        return options, out, ranks.resume_and_step(out, **options | {"recompute": False})

    return run


@pytest.fixture(scope="module")
def spread(request, single, models, tmp_path_factory):
    """Runs all the selected cases of a size at once, and returns the folder of their results."""
    specs = [
        item.callspec
        for item in request.session.items
        if "single" in item.fixturenames and hasattr(item, "callspec")
    ]
    selected = dict.fromkeys(spec.params["name"] for spec in specs)

    @functools.cache
    def run(size):
        folder = tmp_path_factory.mktemp("ranks")
        jobs = {
            name: (layout_of(name), ranks.resume_and_step, single(name.partition(":")[2])[0])
            for name in selected
            if size_of(name) == size
        }
        if size == 2:
            jobs["uneven"] = ({"data": 2}, ranks.uneven_losses, {"model": models["qwen3"]})
        return folder, ranks.run_on_ranks(size, folder, jobs)

    def results(size):
        folder, exit_codes = run(size)
        assert exit_codes == [0] * size
        return folder

    return results


def stored(folder, model, kind, lora=None):
    weights = load_family(str(model)).weights
    if lora:
        weights = [factor for pair in adapters(weights, lora).values() for factor in pair]
    state = StoredState(folder)
    return {weight.name: state.read(weight, kind) for weight in weights}


@pytest.mark.parametrize("name", NAMES)
def test_a_layout_restores_and_steps_as_one_rank_does(single, spread, name):
    options, alone, expected = single(name.partition(":")[2])
    out, model = spread(size_of(name)) / name, options["model"]
    dtype = options.get("dtype", torch.float32)
    tolerance = 1e-4 if dtype == torch.float32 else 0.1
    read = functools.partial(stored, model=model, lora=options.get("lora"))
    for kind in (WEIGHTS, *MOMENTS):
        assert_same_tensors(read(out / "resumed", kind=kind), read(alone / "first", kind=kind), 0)
        ours, theirs = (read(folder / "stepped", kind=kind) for folder in (out, alone))
        # Adam turns a tiny gradient's rounding into a whole step, and LoRA's B is only such steps.
        is_noisy = kind == WEIGHTS and "lora+bf16" in name
        assert_same_tensors(ours, theirs, 2 * tolerance if is_noisy else tolerance)
    StoredState(out / "stepped").read_into(updates := torch.empty(1, 1), UPDATES, (1, 1))
    assert updates == 2
    for rank in range(size_of(name)):
        result = torch.load(out / str(rank))
        assert result["metrics"] == pytest.approx(expected["metrics"], rel=tolerance, abs=1e-6)
        start = {key: tensor.to(dtype) for key, tensor in tensors_of(model).items()}
        assert_same_tensors(result["loaded"], start, 0)
        assert_same_tensors(result["resumed"], expected["resumed"], tolerance / 100)
        assert_same_tensors(result["stepped"], expected["stepped"], tolerance)


def test_the_mean_over_steps_does_not_depend_on_micro_batches_or_ranks(models, spread, tmp_path):
    model, out = models["qwen3"], spread(2) / "uneven"
    assert ranks.uneven_losses(tmp_path, model) + torch.load(out / "0") == pytest.approx([0.2] * 6)
    first, *others = (
        stored(folder / f"split{split}", model, "exp_avg")
        for folder in (tmp_path, out)
        for split in range(3)
    )
    assert all(gradient.any() for gradient in first.values())
    for other in others:
        assert_same_tensors(other, first)


@pytest.mark.parametrize(
    ("kind", "layout", "message"),
    [
        ("tied", {"expert": 2}, "expert=2, and the model has no experts"),
        ("tied", {"pipeline": 3}, "pipeline=3 does not divide the model's 2 layers"),
        ("tied", {"tensor": 4}, "tensor=4 does not divide the model's 2 key-value heads"),
        ("higgs", {"tensor": 2, "context": 4}, "context=4 does not divide .* 4 attention heads"),
        ("moe", {"tensor": 2, "expert": 8}, "expert=8 does not divide .* 8 experts.* 1, 2, 4, 8"),
    ],
)
def test_a_layout_that_the_model_cannot_take_is_refused(kind, layout, message, tmp_path):
    backbone = load_family(str(MODELS[kind](tmp_path))).backbone
    with pytest.raises(SettingsError, match=message):
        check_layout(backbone, ParallelSettings(**layout))
