import numpy as np
import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

from runtime.config.train import TrainSettings
from runtime.errors import NoWeightsError
from runtime.families.checkpoint import save_model
from runtime.training.packing import Branch, Tree
from runtime.training.sft import supervised_step
from runtime.trajectory import Version
from tests.support.models import Reference
from tests.support.parts import (
    assert_same_tensors,
    copy_of,
    loaded_engine,
    new_engine,
    new_trainer,
    recorded_groups,
    refit,
    request_of,
    tensors_of,
)
from tests.test_trainer import trees_of


def adapted(model, steps=1, lr=0.05, **options):
    trainer = new_trainer(model, lora=4, lr=lr, **options)
    trees = trees_of(recorded_groups(model, Reference(model)))
    for _ in range(steps):
        supervised_step(trainer, trees)
    return trainer, trees


def test_the_factors_gradients_equal_pefts(model):
    (trainer, trees), reference = adapted(model), Reference(model)
    config = LoraConfig(r=4, lora_alpha=32, target_modules=r".*_proj")
    peft = inject_adapter_in_model(config, reference.model)
    theirs = {
        n.partition("layers.")[2].replace(".default", ""): p
        for n, p in peft.named_parameters()
        if p.requires_grad
    }
    ours = {part.weight.name.partition("layers.")[2]: part.parameter for part in trainer._trained}
    for name, parameter in theirs.items():
        parameter.data.copy_(ours[name])
    sum(
        reference.logprobs(t.prompt, b.actions, b.mask).sum() for t in trees for b in t.branches
    ).backward()
    trainer.accumulate(trainer.pack(trees), 1.0, lambda _, logprobs: logprobs.sum())
    assert_same_tensors(
        {name: parameter.main_grad.cpu() for name, parameter in ours.items()},
        {name: parameter.grad for name, parameter in theirs.items()},
    )


def test_only_projections_change_and_the_reference_is_the_base(model):
    trainer, trees = adapted(model, keep_reference=True)
    base, packs = tensors_of(model), trainer.pack(trees)
    for name, tensor in copy_of(trainer.weights()).items():
        assert torch.equal(tensor, base[name]) != ("_proj" in name), name
    (expected,) = new_trainer(model).logprobs(packs, 1.0)
    torch.testing.assert_close(trainer.logprobs(packs, 1.0, reference=True)[0], expected)
    assert (trainer.logprobs(packs, 1.0)[0] - expected).abs().mean() > 0.1


def test_in_bfloat16_the_trainer_runs_exactly_the_weights_that_it_sends(model, tmp_path):
    """The step is so small that rounding loses much of it, and both must lose the same."""
    trainer, trees = adapted(model, lr=1e-4, dtype=torch.bfloat16)
    save_model(trainer.spec.family, trainer.weights(), tmp_path)
    packs = trainer.pack(trees)
    (ours,), (sent,), (base,) = (
        each.logprobs(packs, 1.0)
        for each in (trainer, *(new_trainer(m, dtype=torch.bfloat16) for m in (tmp_path, model)))
    )
    assert torch.equal(ours, sent) and not torch.equal(ours, base)


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("bfloat16", 0.03)])
async def test_after_a_large_step_old_and_restarted_replicas_match_the_trainer(model, dtype, bound):
    trainer, _ = adapted(model, dtype=getattr(torch, dtype))
    old, restarted = await loaded_engine(model, dtype=dtype), new_engine(model, dtype=dtype)
    request = request_of(4, 9, 5)

    async def gap(engine):
        samples = await engine.generate(request)
        tree = Tree(request.prompt.tokens, [Branch(s.actions, s.mask) for s in samples])
        (ours,) = trainer.logprobs(trainer.pack([tree]), 1.0)
        theirs = np.concatenate([sample.logprobs for sample in samples])
        return np.abs(ours.cpu().numpy() - theirs).sum() / sum(s.mask.sum() for s in samples)

    assert await gap(old) > 0.2
    with pytest.raises(NoWeightsError):
        await restarted.generate(request)
    for engine in (old, restarted):
        await refit(engine, dict(trainer.weights()), Version(0, 1))
        assert await gap(engine) < bound
        await engine.close()


@pytest.mark.parametrize(
    ("given", "rank"), [("8", 8), (8, 8), ({"rank": 2}, 2), ("true", 16), (False, None), (0, None)]
)
def test_the_setting_has_short_forms(given, rank):
    assert getattr(TrainSettings(lora=given).lora, "rank", None) == rank
