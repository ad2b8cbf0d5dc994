import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.torch import load_file, save_file

from benchmarks.workloads import HIGGS_4B
from runtime.errors import DataError, ModelError, TrajectoryError
from runtime.families import load_family
from runtime.families.checkpoint import parameter_count, save_model, stored_weights
from runtime.families.delay import delay, undelay
from runtime.training.packing import Branch, Tree
from runtime.trajectory import Stop
from tests.support.models import write_higgs
from tests.support.parts import assert_same_tensors, new_trainer, replay, tensors_of

BEGIN, END = 1024, 1025
FRAMES = np.arange(80, dtype=np.int32).reshape(10, 8)
CODEC_TENSOR = "tied.embedding.modality_embeddings.0.model.fc2.bias"


@pytest.fixture(scope="module")
def higgs(tmp_path_factory):
    return load_family(str(write_higgs(tmp_path_factory.mktemp("real-codes"), choices=1026)))


def draws_with_ends(*cells, rows=40):
    draws = np.random.default_rng(0).integers(0, 1024, (rows, 8))
    for cell in cells:
        draws[cell] = END
    return draws


def run_rules(family, draws):
    memory, moves = torch.zeros(1, dtype=torch.long), []
    for step, draw in enumerate(torch.tensor(draws)):
        moves.append(family.move(torch.tensor([step]), draw[None], memory))
        memory = moves[-1].memory
        if moves[-1].finished:
            break
    rows = torch.cat([move.actions for move in moves]).int().numpy()
    return rows, torch.cat([move.sampled for move in moves]).numpy(), bool(moves[-1].finished)


@pytest.mark.slow
def test_sampler_mask_delay_and_prompt_agree_with_sglang_omni(higgs):
    random = np.random.default_rng(1)
    draws = [draws_with_ends(*c) for c in ([], [(3, 0)], [(7, 0)], [(8, 0)], [(33, 0)], [(34, 0)])]
    for rows in random.integers(1, 40, 60):
        codes = random.integers(0, 1024, (rows, 8))
        draws.append(np.where(random.random(codes.shape) < 0.1, END, codes))
    cases = {
        "draws": [case.tolist() for case in draws],
        "frames": FRAMES.tolist(),
        "tokenizer": str(higgs.folder / "tokenizer.json"),
        "prompts": [
            {"prompt_text": "w4 w9"},
            {"prompt_text": "w4 w9", "num_ref_tokens": 57, "reference_text": "w5 w6"},
            {"prompt_text": "w4 w9", "num_ref_tokens": 32},
        ],
    }
    command = [sys.executable, "-m", "tests.support.higgs_oracle"]
    oracle = json.loads(subprocess.check_output(command, input=json.dumps(cases).encode()))
    for case, theirs in zip(draws, oracle["samples"], strict=True):
        rows, mask, finished = run_rules(higgs, case)
        assert (rows.tolist(), finished) == (theirs["rows"], theirs["finished"])
        # No draw is a begin code, so the cells that the server kept are the ones it sampled.
        assert (mask == (np.array(theirs["rows"]) == case[: len(rows)])).all()
        assert mask[np.array(theirs["content"])].all()
        assert undelay(rows).tolist() == theirs["frames"]
    assert {theirs["finished"] for theirs in oracle["samples"]} == {True, False}
    assert delay(FRAMES, BEGIN, END).tolist() == oracle["delayed"]
    (ids,) = higgs.tokenize(["w4 w9"])
    voiced = [higgs.with_voice(ids, "w5 w6", 32000, 16000), higgs.with_voice(ids, None, 9, 16000)]
    assert [ids, *voiced] == oracle["prompts"]


@pytest.mark.parametrize(
    ("ends", "length", "stop"),
    [
        ([(3, 0), (20, 0)], 27, Stop.FINISHED),
        ([(10, 0), (12, 0)], 17, Stop.FINISHED),
        ([(3, 0), (10, 1)], 40, Stop.TRUNCATED),
        ([(34, 0)], 40, Stop.TRUNCATED),
    ],
)
def test_only_a_late_end_code_in_codebook_zero_stops(higgs, ends, length, stop):
    rows, _, _ = run_rules(higgs, draws_with_ends(*ends))
    mask, found = replay(higgs, rows)
    assert (len(rows), found, mask.sum()) == (length, stop, length * 8 - 28)
    assert all(mask[cell] for cell in ends)


def test_rows_without_their_forced_cells_are_refused(higgs):
    with pytest.raises(TrajectoryError, match="step 0 lacks its forced cells"):
        replay(higgs, FRAMES)


def test_the_decision_to_stop_gets_a_gradient(higgs):
    rows, mask, _ = run_rules(higgs, draws_with_ends((10, 0)))
    trainer = new_trainer(higgs.folder)
    packs = trainer.pack([Tree(np.array([4, 5], np.int32), [Branch(rows, mask)])])
    trainer.accumulate(packs, 1.0, lambda _, logprobs: logprobs[10])
    pull = trainer.model.embedding.word_embeddings.weight.main_grad.norm(dim=1)
    # The end code is no input of that row, so this comes through the head, as the chosen code's.
    assert pull[END] > 100 * pull[:1026].median()


@given(
    st.tuples(st.integers(0, 12), st.integers(2, 8)).flatmap(
        lambda s: arrays(np.int32, s, elements=st.integers(0, 1023))
    )
)
def test_the_delay_pattern_shifts_each_codebook_and_can_be_undone(frames):
    count, codebooks = frames.shape
    rows = delay(frames, BEGIN, END)
    assert rows.shape == (count + codebooks - 1, codebooks)
    for (row, codebook), code in np.ndenumerate(rows):
        frame = row - codebook
        assert code == (BEGIN if frame < 0 else END if frame >= count else frames[frame, codebook])
    for length in range(len(rows) + 1):
        assert np.array_equal(undelay(rows[:length]), frames[: max(length - codebooks + 1, 0)])


def test_a_demonstration_ends_where_the_sampler_would(higgs):
    assert replay(higgs, higgs.demonstration({"codes": FRAMES.tolist()}))[1] == Stop.FINISHED
    for codes in (FRAMES[:7].tolist(), FRAMES[:, :7].tolist(), (FRAMES + 1000).tolist(), [[1], []]):
        with pytest.raises(DataError, match="codes"):
            higgs.demonstration({"codes": codes})


def test_the_real_config_has_the_real_checkpoints_size(tmp_path):
    audio = {"num_codebooks": 8, "vocab_size": 1026}
    config = {"model_type": "higgs_multimodal_qwen3", "audio_encoder_config": audio}
    (tmp_path / "config.json").write_text(json.dumps(config | {"text_config": HIGGS_4B}))
    family = load_family(str(tmp_path))
    assert (len(family.weights), parameter_count(family)) == (399, 4_043_480_576)


def rewrite(folder, **changes):
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    return load_family(str(folder))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("body.layers.1.mlp.up_proj.weight", None, "is missing"),
        ("body.layers.2.mlp.up_proj.weight", torch.zeros(48, 32), "is not a tensor of this model"),
        ("body.norm.weight", torch.zeros(33), r"has shape \[33\], not \[32\]"),
    ],
)
def test_conversion_names_a_wrong_tensor_in_both_directions(tmp_path, name, tensor, message):
    folder = write_higgs(tmp_path / "base")
    wrong = {k: v for k, v in (tensors_of(folder) | {name: tensor}).items() if v is not None}
    with pytest.raises(ModelError, match=f"{name} {message}"):
        save_model(load_family(str(folder)), wrong.items(), tmp_path / "saved")
    with pytest.raises(ModelError, match=f"{name} {message}"):
        stored_weights(rewrite(folder, **{name: tensor}), folder)


def test_a_model_comes_back_from_megatron_bit_for_bit_with_its_codec(tmp_path):
    folder = write_higgs(tmp_path / "base")
    family = rewrite(folder, **{CODEC_TENSOR: torch.randn(5)})
    save_model(family, new_trainer(folder).weights(), tmp_path / "saved")
    (shard,) = (tmp_path / "saved").glob("*.safetensors")
    assert_same_tensors(load_file(shard), load_file(folder / "model.safetensors"), 0)
    assert load_family(str(tmp_path / "saved")).tokenize(["w4"]) == family.tokenize(["w4"])


def test_the_codec_comes_from_the_checkpoint_and_must_fit_it(tmp_path, higgs):
    with pytest.raises(ModelError, match=r"lacks .* audio codec"):
        higgs.renderer(torch.device("cpu"), random_weights=False)
    mimi = load_family(str(write_higgs(tmp_path, choices=1026, codec="kyutai/mimi")))
    with pytest.raises(ModelError, match=r"2048 codes .* implies 1024"):
        mimi.renderer(torch.device("cpu"), random_weights=False)


def test_rendering_undoes_the_delay_and_plays_special_codes_as_zero(higgs):
    render = higgs.renderer(torch.device("cpu"), random_weights=True)
    marked = FRAMES.copy()
    marked[0, 0] = END
    rows = delay(FRAMES, BEGIN, END)
    plain, special, short = render([rows, delay(marked, BEGIN, END), rows[:7]])
    waveform, rate = plain.audio.waveform()
    assert (len(waveform), rate) == (10 * 960, 24000) and abs(waveform).max() > 0
    np.testing.assert_allclose(special.audio.waveform()[0], waveform, atol=1e-4)
    assert len(short.audio.waveform()[0]) == 0
