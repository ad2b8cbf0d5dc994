import json

import numpy as np
import pytest
import torch

from runtime.errors import DataError, ModelError
from runtime.families import load_family
from runtime.families.checkpoint import parameter_count
from runtime.families.experts import run_experts
from runtime.training.model import PolicyModel
from runtime.training.shards import Shards
from tests.support.models import Reference, describe_real_thinker, write_omni, write_text
from tests.support.parts import (
    DEVICE,
    assert_same_tensors,
    join_ranks,
    loaded_engine,
    new_trainer,
    recorded_groups,
    request_of,
)
from tests.test_trainer import trees_of

# On a GPU the engine runs experts in bfloat16 only, where a near tie can pick another expert.
ENGINE_DTYPE, ENGINE_GAP = ("bfloat16", 0.05) if DEVICE.type == "cuda" else ("float32", 1e-5)


@pytest.fixture(scope="module")
def omni(tmp_path_factory):
    return write_omni(tmp_path_factory.mktemp("omni"))


@pytest.fixture(scope="module", params=["omni", "renormalised", "plain"])
def sparse(request, omni, tmp_path_factory):
    if request.param == "omni":
        return omni
    renormalise = request.param == "renormalised"
    return write_text(tmp_path_factory.mktemp("moe"), "qwen3_moe", norm_topk_prob=renormalise)


def test_the_trainer_matches_transformers_in_logprobs_and_gradients(sparse):
    reference, trainer = Reference(sparse), new_trainer(sparse)
    trees = trees_of(recorded_groups(sparse, reference))
    prompts = {id(branch): tree.prompt for tree in trees for branch in tree.branches}
    (pack,) = trainer.pack(trees)
    expected = torch.cat(
        [reference.logprobs(prompts[id(b)], b.actions, b.mask) for b in pack.branches]
    )
    torch.testing.assert_close(trainer.logprobs([pack], 1.0)[0].cpu(), expected, atol=1e-4, rtol=0)

    expected.sum().backward()
    theirs = {}
    for name, parameter in reference.model.named_parameters():
        if name.startswith(("model.audio_tower.", "model.visual.")):
            continue
        name = name.replace(".language_model.", ".")
        stem, _, last = name.rpartition(".")
        if last == "weight" and name.startswith(("model.", "lm_head.")):
            theirs[name] = parameter.grad
        elif stem.endswith("experts"):
            roles = last.removesuffix("_proj").split("_")
            for expert, fused in enumerate(parameter.grad):
                for role, gradient in zip(roles, fused.chunk(len(roles)), strict=True):
                    theirs[f"{stem}.{expert}.{role}_proj.weight"] = gradient
    trainer.accumulate([pack], 1.0, lambda _, logprobs: logprobs.sum())
    ours = trainer._shards.gather(lambda part: part.within(part.parameter.main_grad))
    assert_same_tensors({name.removeprefix("thinker."): g.cpu() for name, g in ours}, theirs)


async def test_the_engine_matches_transformers(sparse):
    reference, engine = Reference(sparse), await loaded_engine(sparse, dtype=ENGINE_DTYPE)
    request = request_of(4, 9, 5, 17, seeds=range(8), ignore_stop=True)
    gaps = [
        s.logprobs - reference.logprobs(request.prompt.tokens, s.actions, s.mask).detach().numpy()
        for s in await engine.generate(request)
    ]
    await engine.close()
    assert np.abs(gaps).mean() < ENGINE_GAP


def test_the_real_thinker_has_the_published_tensors(tmp_path):
    family = load_family(str(describe_real_thinker(tmp_path)))
    assert (len(family.weights), parameter_count(family)) == (18_867, 30_532_646_912)
    assert family.backbone.frequencies[32] == pytest.approx(1e-3)
    join_ranks()
    with torch.device("meta") as meta:
        model = PolicyModel(family, meta, torch.bfloat16)
    assert sum(parameter.numel() for parameter in model.parameters()) == 30_532_646_912
    tensors = Shards(model, family).gather(lambda part: part.within(part.parameter))
    assert [(n, t.shape) for n, t in tensors] == [(w.name, w.shape) for w in family.weights]


def test_the_thinker_uses_the_processors_template_and_refuses_media(omni):
    family = load_family(str(omni))
    assert family.tokenize([family.prompt_text({"prompt": "w4 w5"})]) == [[2, 4, 5, 23]]
    with pytest.raises(DataError, match="`image`, and the thinker trains on text only"):
        family.prompt_text({"prompt": "w4", "image": "cat.png"})
    with pytest.raises(DataError, match=r"media placeholder <\|audio_pad\|>"):
        family.prompt_text({"prompt": [{"role": "user", "content": "w4 <|audio_pad|>"}]})


@pytest.mark.parametrize(
    "change",
    [
        {"mlp_only_layers": [0]},
        {"decoder_sparse_step": 2},
        {"shared_expert_intermediate_size": 8},
        {"moe_intermediate_size": 6},
    ],
)
def test_other_mixtures_are_refused(change, tmp_path):
    file = describe_real_thinker(tmp_path) / "config.json"
    config = json.loads(file.read_text())
    config["thinker_config"]["text_config"] |= change
    file.write_text(json.dumps(config))
    with pytest.raises(ModelError, match=next(iter(change))):
        load_family(str(tmp_path))


@pytest.mark.parametrize("counts", [(3, 0, 130, 1), (0, 0, 0, 5), (7, 0, 0, 0)])
def test_grouped_gemms_in_bfloat16_equal_a_loop_also_for_idle_experts(counts):
    torch.manual_seed(0)
    experts = torch.repeat_interleave(torch.tensor(counts, device=DEVICE))
    sizes = [(4, 48, 32), (4, 32, 24), (len(experts), 32)]
    ours = [torch.randn(size).to(DEVICE, torch.bfloat16).requires_grad_() for size in sizes]
    gate_up, down, rows = theirs = [x.detach().float().requires_grad_() for x in ours]
    gate, up = torch.einsum("rh,rfh->rf", rows, gate_up[experts]).chunk(2, dim=1)
    expected = torch.einsum("rf,rhf->rh", torch.nn.functional.silu(gate) * up, down[experts])
    outputs = run_experts(*ours, experts)
    outputs.square().sum().backward()
    expected.square().sum().backward()
    assert_same_tensors(
        dict(enumerate([outputs, *(x.grad for x in ours)])),
        dict(enumerate([expected, *(x.grad for x in theirs)])),
        0.02,
    )
