import dataclasses
import resource

import numpy as np
import pytest
import torch

from runtime import products
from runtime.config.train import ObjectiveSettings
from runtime.errors import RunFolderError, TrainingError
from runtime.families.files import save_tensors
from runtime.objective import advantages
from runtime.training import attention, head
from runtime.training.grpo import GrpoStep
from runtime.training.packing import Branch, Tree
from runtime.training.sft import supervised_step
from runtime.trajectory import Group, Score
from tests.support.models import Reference, write_text
from tests.support.parts import (
    DEVICE,
    assert_same_tensors,
    copy_of,
    loaded_engine,
    new_trainer,
    recorded_groups,
    request_of,
)


def trees_of(groups):
    return [
        Tree(group.prompt.tokens, [Branch(s.actions, s.mask) for s in group.samples])
        for group in groups
    ]


def grpo(trainer, waves, updates=1, **objective):
    step = GrpoStep(trainer, ObjectiveSettings(**objective), 1.0, updates)
    for groups in waves:
        step.learn(groups)
    return step


def summed_gradient(trainer, waves, **objective):
    grpo(trainer, waves, **objective)
    trainer.reduce()
    return copy_of(trainer._shards.gather(lambda part: part.within(part.parameter.main_grad)))


def with_samples(groups, **changes):
    def change(sample):
        return dataclasses.replace(sample, **{k: f(sample) for k, f in changes.items()})

    return [dataclasses.replace(g, samples=tuple(map(change, g.samples))) for g in groups]


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_logprobs_match_transformers(model, temperature):
    reference, trainer = Reference(model), new_trainer(model)
    trees = trees_of(recorded_groups(model, reference))
    prompts = {id(branch): tree.prompt for tree in trees for branch in tree.branches}
    (pack,) = trainer.pack(trees)
    expected = [
        reference.logprobs(prompts[id(b)], b.actions, b.mask, temperature) for b in pack.branches
    ]
    (ours,) = trainer.logprobs([pack], temperature)
    torch.testing.assert_close(ours.cpu(), torch.cat(expected), atol=1e-4, rtol=0)


@pytest.mark.parametrize("average", ["step", "sample"])
@pytest.mark.parametrize("tokens", [4096, 16])
def test_packed_gradient_equals_transformers_on_whole_rows(model, average, tokens, monkeypatch):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, DEVICE.type, 200)
    monkeypatch.setattr(attention, "_FEWEST_QUERIES", 2)
    reference = Reference(model)
    groups, count = recorded_groups(model, reference), 0
    for group in groups:
        of_group = advantages([score.reward for score in group.scores])
        for sample, advantage in zip(group.samples, of_group, strict=True):
            logprobs = reference.logprobs(group.prompt.tokens, sample.actions, sample.mask)
            (-advantage * (logprobs.sum() if average == "step" else logprobs.mean())).backward()
            count += len(sample) if average == "step" else 1
    expected = {name: parameter.grad for name, parameter in reference.parameters.items()}
    waves = [groups[:1], groups[1:]]
    assert_same_tensors(
        summed_gradient(new_trainer(model, tokens), waves, average=average), expected
    )
    metrics = grpo(new_trainer(model, tokens), waves, average=average).finish()
    norm = torch.cat([gradient.flatten() for gradient in expected.values()]).norm() / count
    assert metrics["grad_norm"] == pytest.approx(float(norm), rel=1e-4)
    assert metrics["logprob_gap_max"] < 1e-4 and metrics["clipped"] == 0


def test_updates_equal_torch_adam_with_clipping(models):
    reference = Reference(models["llama"])
    trainer = new_trainer(models["llama"], lr=1e-2, max_grad_norm=0.5)
    adam = torch.optim.Adam(reference.parameters.values(), lr=1e-2, betas=(0.9, 0.99))
    for seed in range(3):
        trees = trees_of(recorded_groups(models["llama"], reference, seed=seed))
        rows = [reference.logprobs(t.prompt, b.actions, b.mask) for t in trees for b in t.branches]
        adam.zero_grad()
        (loss := -torch.cat(rows).mean()).backward()
        assert torch.nn.utils.clip_grad_norm_(reference.parameters.values(), 0.5) > 0.5
        adam.step()
        assert supervised_step(trainer, trees)["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert_same_tensors(copy_of(trainer.weights()), reference.parameters, 1e-3)


def test_the_head_divides_by_the_temperature():
    logprob = head.cell_logprobs(
        torch.ones(1, 1), torch.tensor([[2.0], [1.0], [0.0]]), torch.tensor([[0]]), 0.5
    )
    assert logprob.item() == pytest.approx(-0.143, abs=5e-4)


def test_a_failed_score_has_no_gradient_and_no_weight(models):
    model = models["qwen3"]
    (group,) = recorded_groups(model, Reference(model), rewards=[(1, 0, None, 1)])
    kept = [0, 1, 3]
    without = dataclasses.replace(
        group,
        samples=tuple(group.samples[i] for i in kept),
        scores=tuple(group.scores[i] for i in kept),
    )
    ours, theirs = (grpo(new_trainer(model), [[g]]).finish() for g in (group, without))
    assert ours == theirs and ours["grad_norm"] > 0


@pytest.mark.parametrize(("name", "action"), [("qwen3", 1), ("higgs", 0)])
def test_the_pad_id_and_code_zero_are_trained(models, name, action):
    trainer = new_trainer(models[name], lr=1e-2)
    actions = np.full((1, 8 if name == "higgs" else 1), action, np.int32)
    trees = [Tree(np.array([4, 5], np.int32), [Branch(actions, np.ones_like(actions, bool))])]
    (before,) = trainer.logprobs(trainer.pack(trees), 1.0)
    supervised_step(trainer, trees)
    assert before < trainer.logprobs(trainer.pack(trees), 1.0)[0] < 0


def test_several_updates_measure_their_ratio_from_the_weights_before_the_first(models):
    model = models["qwen3"]
    groups = recorded_groups(model, Reference(model))
    metrics = grpo(new_trainer(model, lr=0.05), [groups], updates=3).finish()
    assert metrics["logprob_gap_max"] < 1e-4 and metrics["clipped"] > 0.1


def test_kl_is_zero_at_the_start_and_pulls_back_towards_it(models):
    model = models["qwen3"]
    groups = recorded_groups(model, Reference(model))
    trainer = new_trainer(model, lr=2e-3, betas=(0, 0.99), keep_reference=True)
    loose = {"kl": 1.0, "max_gap": 99, "max_gap_p99": 99}
    assert grpo(trainer, [groups], **loose).finish()["kl"] == 0
    flat = [dataclasses.replace(g, scores=(Score(1.0),) * len(g.scores)) for g in groups]
    first, *_, last = (grpo(trainer, [flat], **loose).finish()["kl"] for _ in range(4))
    assert 0 < last < first / 2


@pytest.mark.parametrize(
    ("shift", "step", "setting"),
    [
        (lambda s: s.logprobs - 0.2, 0, "max_gap="),
        (lambda s: s.logprobs - 4 * (len(s) == 1), 0, "max_gap_p99="),
        (lambda s: s.logprobs - 2, 1, "max_stale_gap="),
    ],
)
def test_a_gap_past_its_bound_stops_the_update(models, shift, step, setting):
    model = models["qwen3"]
    groups = with_samples(recorded_groups(model, Reference(model)), logprobs=shift)
    trainer = new_trainer(model, lr=1e-2)
    before = copy_of(trainer.weights())
    with pytest.raises(TrainingError, match=setting):
        grpo(trainer, [[dataclasses.replace(g, step=step) for g in groups]], max_gap_p99=1).finish()
    assert_same_tensors(copy_of(trainer.weights()), before, 0)


def test_a_non_finite_gradient_is_never_applied(models):
    model = models["qwen3"]
    trainer = new_trainer(model, lr=1e-2)
    before = copy_of(trainer.weights())
    packs = trainer.pack(trees_of(recorded_groups(model, Reference(model))))
    trainer.accumulate(packs, 1.0, lambda _, logprobs: logprobs.sum() * torch.inf)
    with pytest.raises(TrainingError, match="not applied"):
        trainer.update(1)
    assert_same_tensors(copy_of(trainer.weights()), before, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checkpoint_restores_weights_adam_and_the_schedule(models, dtype, tmp_path):
    model = models["higgs"]
    trees = trees_of(recorded_groups(model, Reference(model)))
    first, second = (new_trainer(model, dtype=dtype, lr=1e-2, schedule="cosine") for _ in range(2))
    for _ in range(2):
        supervised_step(first, trees)
    first.save(tmp_path)
    second.load(tmp_path, step=2)
    for _ in range(2):
        assert supervised_step(first, trees) == supervised_step(second, trees)
    assert_same_tensors(copy_of(second.weights()), copy_of(first.weights()), 0)


@pytest.mark.parametrize("mkl_is_fast", [False, True])
async def test_a_model_wide_enough_for_onednn_has_transformers_logprobs_and_gradient(
    mkl_is_fast, tmp_path, monkeypatch
):
    monkeypatch.setattr(products, "_MKL_IS_FAST", mkl_is_fast)
    monkeypatch.setattr(products, "_FEW_ROWS", 8)
    wide = {"hidden_size": 512, "intermediate_size": 512, "head_dim": 128, "vocab_size": 520}
    model = write_text(tmp_path, num_hidden_layers=1, initializer_range=0.03, **wide)
    request, reference = request_of(4, 5, 6, max_length=5), Reference(model)
    samples = await (await loaded_engine(model)).generate(request)
    loss = 0
    for sample, advantage in zip(samples, (-1, 0, 1), strict=True):
        expected = reference.logprobs(request.prompt.tokens, sample.actions, sample.mask)
        np.testing.assert_allclose(sample.logprobs, expected.detach(), atol=1e-4, rtol=0)
        loss -= advantage * expected.sum() / sum(map(len, samples))
    loss.backward()
    trainer = new_trainer(model)
    step = GrpoStep(trainer, ObjectiveSettings(), 1.0, 1)
    step.learn([Group(0, 0, request.prompt, tuple(samples), (Score(0), Score(1), Score(2)))])
    expected = {name: parameter.grad for name, parameter in reference.parameters.items()}
    ours = trainer._shards.gather(lambda part: part.within(part.parameter.main_grad))
    steps = sum(map(len, samples))
    assert_same_tensors({name: grad.cpu() / steps for name, grad in ours}, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_leaving_the_device_between_steps_changes_nothing(models, dtype, tmp_path):
    groups = recorded_groups(model := models["qwen3"], Reference(model))
    loose = ObjectiveSettings(max_gap=9, max_gap_p99=99)

    def step(trainer):
        (grpo := GrpoStep(trainer, loose, 1.0, 1)).learn(groups)
        grpo.finish()
        return trainer

    visitor, resident, resumed = (new_trainer(model, dtype=dtype, lr=1e-2) for _ in range(3))
    visitor.leave()
    visitor.arrive()
    step(visitor).leave()
    assert not any(p.main_grad.untyped_storage().nbytes() for p in visitor.model.parameters())
    visitor.save(tmp_path)
    resumed.load(tmp_path, 1)
    visitor.arrive()
    expected = copy_of(step(step(resident)).weights())
    for trainer in (visitor, resumed):
        assert_same_tensors(copy_of(step(trainer).weights()), expected)


def test_a_checkpoint_or_a_model_that_outgrows_its_room_is_one_clear_error(models, tmp_path):
    trainer, limits = new_trainer(models["qwen3"]), resource.getrlimit(resource.RLIMIT_FSIZE)
    big = {"zeros": torch.zeros(2**16)}
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
    try:
        with pytest.raises(RunFolderError, match="cannot write a checkpoint"):
            trainer.save(tmp_path)
        with pytest.raises(RunFolderError, match=r"cannot write .*too large"):
            save_tensors(big, tmp_path / "model.safetensors")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
