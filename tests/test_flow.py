import asyncio
import dataclasses
import json
import shutil
import subprocess
import sys

import diffusers
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import antiphon
from antiphon.prepare import fingerprints
from deployments.policy import Policy
from runtime.backends import load_backend
from runtime.config.flow import FlowSettings
from runtime.engines.flow.sampling import draw_window
from runtime.errors import (
    DataError,
    ModelError,
    NoWeightsError,
    RefitError,
    SettingsError,
    TrainingError,
)
from runtime.families.flow import h3, load_flow_family
from runtime.families.flow.transition import Gaussian, transition
from runtime.objective import advantages
from runtime.rewards.base import Sample
from runtime.rewards.settings import PickScoreSettings, WhisperSettings
from runtime.storage.ledger import Entry
from runtime.storage.run_folder import RunFolder
from runtime.summary import sample_lines
from runtime.training.flow.trainer import FlowPack
from runtime.trajectory import Version
from tests.support import flow
from tests.support.flow import (
    new_engine,
    new_trainer,
    publish,
    request_of,
    roll_out,
    settings_of,
    take_step,
)
from tests.support.parts import DEVICE, assert_same_tensors, copy_of, refit
from tests.support.ranks import run_on_ranks
from tests.support.runs import lines

pytestmark = pytest.mark.slow

LOOSE = {"max_gap": 99, "max_gap_p99": 99, "clip_low": 0.5, "clip_high": 0.5}


@pytest.fixture(params=flow.WRITERS)
def pipeline(pipelines, request):
    return pipelines[request.param]


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    file = tmp_path_factory.mktemp("oracle") / "results"
    subprocess.run([sys.executable, "-m", "tests.support.diffusion_oracle", file], check=True)
    return torch.load(file)


async def started(settings):
    trainer, engine = new_trainer(settings), new_engine(settings)
    await publish(trainer, engine)
    return trainer, engine


async def after_one_step(settings):
    trainer, engine = await started(settings)
    take_step(trainer, settings, await roll_out(engine))
    await publish(trainer, engine, 1)
    return trainer, engine


def test_transitions_are_sglangs_and_only_the_refused_steps_are_singular(oracle):
    singular = set()
    for path, step, case, after, logprob in oracle["steps"]:
        if not logprob.isfinite().all():
            singular.add((path, case[0], step))
            continue
        move = transition(*case)
        noise = torch.randn(after.shape, generator=torch.Generator().manual_seed(0))
        torch.testing.assert_close(move.mean + move.std * noise, after, atol=2e-6, rtol=0)
        if case[0] != "ode":
            torch.testing.assert_close(move.logprob(after), logprob, atol=1e-6, rtol=0)
    assert singular == {("h3", "sde", 0), ("h3", "cps", 5), ("image", "cps", 5)}


def test_h3s_layout_and_schedules_are_sglangs_without_the_padding(oracle, pipelines):
    settings, theirs = FlowSettings(short_edge=64, seconds=4), oracle["layout"]
    ours = h3.layout(h3.geometry(settings), 7, torch.device("cpu"))
    _, rows, padded = theirs["cu_seqlens"]
    assert len(ours["token_tags"]) == rows < padded
    for name, their_name in {
        "position_ids": "img_position_ids",
        "token_tags": "token_tags",
        "video_indices": "img_pos",
        "audio_indices": "audio_pos",
        "text_indices": "text_pos",
    }.items():
        assert torch.equal(ours[name], theirs[their_name][:rows]), name
    sigmas = load_flow_family(str(pipelines["h3"])).sigmas(settings, 10)
    assert [levels.tolist() for levels in sigmas.values()] == oracle["sigmas"]


def test_the_kl_is_that_of_the_two_gaussians():
    ours, theirs = torch.randn(2, 3, 4, 5)
    normal = torch.distributions.Normal
    expected = torch.distributions.kl_divergence(normal(ours, 0.3), normal(theirs, 0.3))
    torch.testing.assert_close(Gaussian(ours, 0.3).kl(Gaussian(theirs, 0.3)), expected.mean((1, 2)))


def test_a_batch_deviation_keeps_the_groups_baseline():
    batch = [1, 2, 10, None, 30]
    assert advantages([1, 2], batch) == pytest.approx([-0.5, 0.5] / np.std([1, 2, 10, 30], ddof=1))


@pytest.mark.parametrize("kind", ["sde", "cps"])
async def test_sampled_four_at_a_time_and_scored_alone_they_agree(pipeline, kind):
    train = {"tokens_per_microbatch": 1, "recompute": True}
    settings = settings_of(pipeline, flow={"transition": kind}, train=train, objective={"kl": 1})
    trainer, engine = await after_one_step(settings)
    metrics = take_step(trainer, settings, await roll_out(engine, 1))
    assert metrics["logprob_gap"] < 1e-6 < metrics["kl"]
    assert metrics["grad_norm"] > 0


@pytest.mark.parametrize("random_weights", [False, True])
async def test_in_bfloat16_they_agree_too(pipeline, random_weights):
    settings = settings_of(
        pipeline,
        model={"dtype": "bfloat16", "random_weights": random_weights},
        objective={"max_gap": 1e-4},
        train={"recompute": True},
    )
    trainer, engine = await after_one_step(settings)
    assert take_step(trainer, settings, await roll_out(engine, 1))["logprob_gap"] < 1e-4


async def test_the_gap_check_fails_when_h3s_audio_is_zeroed(pipelines):
    settings = settings_of(pipelines["h3"])
    trainer, engine = await started(settings)
    groups = await roll_out(engine)
    for group in groups:
        for sample in group.samples:
            sample.context["before/audio"][:] = 0
    with pytest.raises(TrainingError, match=r"objective\.max_gap"):
        take_step(trainer, settings, groups)


async def test_a_group_shares_its_start_and_window_and_each_sample_has_its_own_stream(pipelines):
    settings = settings_of(pipelines["sd3"])
    trainer, first = await started(settings)
    await publish(trainer, second := new_engine(settings))

    async def sample(*replicas):
        return await asyncio.gather(*(replicas[i % 2].generate(request_of(i)) for i in range(4)))

    groups, again = await sample(first, second), await sample(second, first)
    actions = [s.actions.tobytes() for group in groups for s in group]
    assert len(set(actions)) == 16
    assert actions == [s.actions.tobytes() for group in again for s in group]
    for key in ("before/latents", "sigmas/latents", "prompt/tokens"):
        assert all(len({id(s.context[key]) for s in group}) == 1 for group in groups)
    windows = {draw_window(settings.flow, request_of(i).seeds) for i in range(20)}
    assert windows == {range(1, 3), range(2, 4)}


async def test_a_restarted_replica_refuses_until_it_matches_the_trainer(pipelines):
    settings = settings_of(pipelines["sd3"], train={"lr": 0.5})
    trainer, _ = await after_one_step(settings)
    replica = Policy(flow.spec_of(settings), {})
    with pytest.raises(NoWeightsError):
        await replica.generate(request_of(0))
    await publish(trainer, engine := await replica._ready(), 1)
    groups = await roll_out(replica, 1)
    assert groups[0].weight_steps == (1, 1)
    with pytest.raises(TrainingError, match="gap"):
        take_step(new_trainer(settings), settings, groups)
    assert take_step(trainer, settings, groups)["logprob_gap"] < 1e-6

    tensors = dict(trainer.weights())
    name, factor = tensors.popitem()
    with pytest.raises(RefitError, match=r"no tensor named stray\.lora_B"):
        await refit(engine, tensors | {"stray.lora_B.weight": factor}, Version(0, 2))
    with pytest.raises(RefitError, match=f"{name} was never sent"):
        await refit(engine, tensors, Version(0, 2))


async def test_the_ledger_gives_back_what_trains_the_same_and_caps_the_media(pipeline, tmp_path):
    settings, ledger = settings_of(pipeline), RunFolder(tmp_path).ledger
    trainer, engine = await started(settings)
    groups = await roll_out(engine)
    for step in range(4):
        sealed = [ledger.seal(Entry(step, group.slot), group) for group in groups]
    found = [ledger.find(Entry(0, g.slot), g.prompt) for g in groups]
    assert (
        found[0].samples[0].context["prompt/tokens"] is found[0].samples[1].context["prompt/tokens"]
    )
    assert take_step(trainer, settings, found) == take_step(new_trainer(settings), settings, groups)
    size = sum((tmp_path / s.output.media).stat().st_size for g in sealed for s in g.samples)
    ledger.trim_media(2, 2.5 * size / 2**20)
    assert sorted(int(folder.name[-1]) for folder in tmp_path.glob("media/*")) == [1, 2, 3]


async def test_a_resumed_trainer_goes_on_as_if_it_had_not_stopped(pipelines, tmp_path):
    train = {"updates": 2, "schedule": "cosine", "warmup_steps": 2}
    settings = settings_of(pipelines["sd3"], train=train)
    trainer, engine = await after_one_step(settings)
    trainer.save(tmp_path)
    (resumed := new_trainer(settings)).load(tmp_path, 1)
    groups = await roll_out(engine, 1)
    assert take_step(resumed, settings, groups) == take_step(trainer, settings, groups)
    assert_same_tensors(copy_of(resumed.weights()), copy_of(trainer.weights()), 0)


async def test_taking_turns_leaves_only_the_adapter_and_changes_nothing(pipeline):
    def frozen(denoiser):
        return sum(p.numel() for name, p in denoiser.model.named_parameters() if "lora" not in name)

    settings = settings_of(pipeline, placement={"take_turns": True})
    trainer, engine = await started(settings)
    groups = await roll_out(engine)
    assert frozen(trainer._denoiser) == 0 < frozen(engine._visitor)
    await engine.forget()
    trainer.arrive()
    assert frozen(engine._visitor) == 0 < frozen(trainer._denoiser)
    plain = new_trainer(settings_of(pipeline))
    assert take_step(trainer, settings, groups) == take_step(plain, settings, groups)
    trainer.leave()
    await publish(trainer, engine, 1)
    assert frozen(trainer._denoiser) == 0
    assert take_step(plain, settings, await roll_out(engine, 1))["logprob_gap"] < 1e-6


async def test_a_compiled_model_scores_the_old_policy_with_the_gradients_own_graph(
    pipelines, monkeypatch
):
    settings = settings_of(pipelines["sd3"], train={"updates": 2, "lr": 0})
    trainer, engine = await started(settings)
    groups, modes = await roll_out(engine), set()
    monkeypatch.setattr(type(trainer.spec), "compiles", True)
    trainer._model.register_forward_hook(lambda *_: modes.add(torch.is_grad_enabled()))
    assert take_step(trainer, settings, groups)["clipped"] == 0 and modes == {True}


async def test_the_step_that_a_group_shares_is_computed_once_for_the_same_gradient(pipeline):
    settings = settings_of(pipeline)
    shared, engine = await started(settings)
    groups, apart, rows = await roll_out(engine, groups=1), new_trainer(settings), []
    apart._packs_of = lambda group: [FlowPack(group, step, is_shared=False) for step in range(2)]
    step = shared._denoiser.step
    shared._denoiser.step = lambda x, *a, **k: rows.append(len(x["latents"])) or step(x, *a, **k)
    ours, theirs = (take_step(trainer, settings, groups) for trainer in (shared, apart))
    assert rows == [1, 4] and ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)


async def test_the_update_is_the_same_on_two_ranks_whole_or_sharded(pipelines, tmp_path):
    jobs, expected = {}, {}
    for name in ("sd3", "h3"):
        common = {"objective": LOOSE | {"kl": 0.1}, "train": {"lr": 1e-3}}
        steps = {"noisy_steps": 1}
        settings = settings_of(pipelines[name], flow=steps, **common)
        groups = await roll_out((await started(settings))[1])
        expected[name] = flow.step_on_rank(tmp_path, settings, groups)
        for shard in (False, True):
            common["train"]["recompute"] = shard
            split = settings_of(pipelines[name], flow=steps | {"shard": shard}, **common)
            jobs[f"{name}-{shard}"] = {}, flow.step_on_rank, {"settings": split, "groups": groups}
    assert run_on_ranks(2, tmp_path, jobs) == [0, 0]
    for job in jobs:
        name, shard = job.split("-")
        (metrics, weights, held), theirs = torch.load(tmp_path / job / "1"), expected[name]
        for key in ("grad_norm", "kl"):
            assert metrics[1][key] == pytest.approx(theirs[0][1][key], rel=1e-3)
        assert_same_tensors(weights, theirs[1], 1e-3)
        assert (held < 0.8 * theirs[2]) == (shard == "True")


def stock_sample(folder, adapter, request, settings):
    """The pixels, and H3's sound, that diffusers' own pipeline makes from the same noise."""
    stream, prompt = torch.Generator().manual_seed(request.seeds[0]), request.prompt.row["prompt"]
    shapes = load_flow_family(str(folder)).shapes(settings)
    noise = [torch.randn(shape, generator=stream)[None] for shape in shapes.values()]
    if folder.name == "h3":
        return stock_h3_sample(folder, adapter, prompt, *noise, settings)
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    if adapter:
        pipeline.load_lora_weights(adapter)
    scale = {"guidance_scale" if folder.name == "sd3" else "true_cfg_scale": settings.guidance}
    images = pipeline(
        prompt,
        negative_prompt=settings.negative_prompt,
        height=settings.height,
        width=settings.width,
        num_inference_steps=settings.eval_steps,
        latents=noise[0],
        output_type="np",
        **scale,
    ).images
    return images * 255, None


def stock_h3_sample(folder, adapter, prompt, video, audio, settings):
    from diffusers.modular_pipelines.minimax_h3.encoders import get_qwen3vl_prompt_embeds

    blocks = diffusers.MiniMaxH3Blocks().get_workflow("t2va")
    del blocks.sub_blocks["text_encoder"]
    pipeline = blocks.init_pipeline()
    parts = {p: diffusers.AutoModel.from_pretrained(str(folder / p)) for p in flow.H3_MODELS}
    scheduler = diffusers.MiniMaxH3Scheduler
    pipeline.update_components(**parts, scheduler=scheduler(12), audio_scheduler=scheduler(3))
    if adapter:
        pipeline.load_lora_weights(adapter)
    encoder = transformers.Qwen3VLForConditionalGeneration.from_pretrained(folder / "text_encoder")
    # The real processor needs torchvision. Of a text, it says only that no token is an image.
    processor = type("Processor", (), {"create_mm_token_type_ids": np.zeros_like})
    text = get_qwen3vl_prompt_embeds(encoder, processor, flow.tokenizer().encode(prompt))
    size = h3.geometry(settings)
    made = pipeline(
        prompt_embeds=text.detach(),
        text_token_tags=torch.ones(text.shape[1], dtype=torch.long),
        height=32,
        width=64,
        num_frames=124,
        num_inference_steps=settings.eval_steps + 1,
        latents=video.view(1, *size[:3], 4, 2, 2)
        .permute(0, 4, 1, 2, 5, 3, 6)
        .reshape(1, 4, -1, 2, 4),
        audio_latents=audio.view(2, size.audio, -1).transpose(1, 2),
        output_type="np",
        output=["videos", "audio"],
    )
    return made["videos"][0] * 255, made["audio"][0].mean(dim=0).numpy()


async def test_diffusers_with_the_exported_adapter_makes_what_the_engine_does(
    pipeline, tmp_path, monkeypatch
):
    # diffusers makes no clip under 5 s.
    settings = settings_of(pipeline, flow={"seconds": 5}, train={"lr": 0.2})
    settings = settings.model_copy(update={"output": tmp_path / "run"})
    short = settings_of(pipeline, train={"lr": 0.2})
    (trainer, _), run = await after_one_step(short), RunFolder(settings.output)
    with run.claim(settings, fingerprints(settings, load_backend(settings.model))):
        trainer.save(partial := run.desk.begin_folder())
        run.commit_checkpoint(partial, 1, keep=1)
    antiphon.export(run.path, tmp_path / "adapter")
    await publish(trainer, engine := new_engine(settings), 1)
    raw = []
    monkeypatch.setattr(h3.Video, "from_frames", lambda frames, *_: raw.append(frames))
    request = request_of(1, count=1, epoch=None)
    made = (await engine.generate(request))[0].output
    ours = raw[0] if raw else made.image.pixels()[None]
    pixels, sound = stock_sample(pipeline, tmp_path / "adapter", request, settings.flow)
    assert np.abs(pixels - ours).max() < 0.6
    assert np.abs(stock_sample(pipeline, None, request, settings.flow)[0] - ours).max() > 2
    if sound is not None:
        assert np.abs(made.audio.waveform()[0] - sound).max() < 1e-3 < sound.std()


async def test_a_clip_plays_with_its_sound_and_pickscore_is_the_mean_of_its_frames(
    pipelines, tmp_path
):
    import av

    _, engine = await started(settings_of(pipelines["h3"]))
    request = request_of(1, count=2)
    samples = [Sample.of(request.prompt.row, s.output) for s in await engine.generate(request)]
    (tmp_path / "clip.mp4").write_bytes(samples[0].video.data)
    with av.open(tmp_path / "clip.mp4") as clip:
        sound = np.concatenate([frame.to_ndarray() for frame in clip.decode(audio=0)], axis=1)
    heard, rate = samples[0].audio.waveform()
    assert samples[0].frames().shape == (22, 32, 64, 3)
    assert len(heard) / rate == pytest.approx(22 / 24, abs=0.02)
    assert np.corrcoef(sound.mean(axis=0)[: len(heard)], heard)[0, 1] > 0.9

    model, processor = flow.write_clip(tmp_path)
    samples[1] = dataclasses.replace(samples[1], prompt="boat")
    settings = PickScoreSettings(model=str(tmp_path), frames=3, batch_size=4)
    scores = await settings.build(DEVICE.type, False).score(samples)
    for sample, score in zip(samples, scores, strict=True):
        pixels = processor(list(sample.frames()[[0, 10, 21]]), return_tensors="pt")
        image = model.get_image_features(**pixels).pooler_output
        text = model.get_text_features(torch.tensor([flow.tokenizer().encode(sample.prompt)]))
        cosine = torch.cosine_similarity(image, text.pooler_output).mean()
        assert score.reward == pytest.approx(
            (model.logit_scale.exp() * cosine / 26).item(), abs=1e-5
        )


def test_a_speech_reward_listens_for_what_the_row_says():
    WhisperSettings().check_row("...", {"says": "Good morning"})
    with pytest.raises(DataError, match="nothing to say"):
        WhisperSettings().check_row("A man greets us", {"says": "..."})


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("video", ["flow.window=[0, 3]"], "step 0, where H3's sde step is singular"),
        ("image", ["flow.transition=cps", "flow.window=[7, 10]"], "cps .* singular. End it at 9"),
        ("image", ["flow.window=[1, 11]"], "must end by steps=10"),
        ("image", ["flow.height=6"], "multiples of 4"),
        ("image", ["flow=null"], "needs a `flow` section"),
        ("image", ["train.parallel.tensor=2"], "flow.shard=true"),
        ("image", ["rewards=[{kind: exact_match}]"], "scores text, .* makes frames"),
        ("image", ["placement.take_turns=true", "rollout.max_staleness=1"], "never overlap"),
        ("video", ["flow.height=64"], "flow.height does not apply .* flow.aspect_ratio"),
        ("video", ["flow.guidance=2"], "distilled"),
        ("speech", ["flow.steps=8", "rewards=[{kind: exact_match}]"], "no flow model"),
    ],
)
def test_check_refuses(recipe, overrides, message):
    with pytest.raises(SettingsError, match=message):
        antiphon.check(recipe, *overrides)


def test_a_text_encoder_that_lacks_a_tensor_is_refused(pipeline, tmp_path):
    folder = shutil.copytree(pipeline, tmp_path / pipeline.name)
    tensors = load_file(file := folder / "text_encoder/model.safetensors")
    save_file({n: t for n, t in tensors.items() if "layers.0.mlp" not in n}, file)
    with pytest.raises(ModelError, match=r"text_encoder lacks .*layers\.0\.mlp"):
        load_flow_family(str(folder)).text_encoder(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"_class_name": "FlowMatchHeunDiscreteScheduler"}, "has a FlowMatchHeun"),
        ({"use_dynamic_shifting": True}, "use_dynamic_shifting"),
        ({}, "has no text_encoder_3/"),
    ],
)
def test_a_pipeline_that_could_not_run_as_meant_is_refused(change, message, pipelines, tmp_path):
    skipped = shutil.ignore_patterns("text_encoder_3")
    folder = shutil.copytree(pipelines["sd3"], tmp_path / "sd3", ignore=skipped)
    file = folder / "scheduler/scheduler_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    settings = settings_of(folder)
    with pytest.raises(ModelError, match=message):
        load_backend(settings.model).check(settings, stored=True)


async def test_a_group_without_its_latents_logs_the_same(pipelines):
    _, engine = await started(settings_of(pipelines["h3"]))
    groups = await roll_out(engine)
    light = [group.without_latents() for group in groups]
    assert list(sample_lines(light)) == list(sample_lines(groups))
    assert 100 * light[0].nbytes < groups[0].nbytes


def test_a_pipeline_needs_a_text_encoder_but_sd3_can_do_without_t5(pipelines, tmp_path):
    folder = shutil.copytree(pipelines["sd3"], tmp_path / "sd3")

    def without(*parts):
        index = json.loads((folder / "model_index.json").read_text())
        index |= {part: [None, None] for part in parts}
        (folder / "model_index.json").write_text(json.dumps(index))
        return load_backend(settings_of(folder).model)

    encode = without("text_encoder_3", "tokenizer_3").family.text_encoder(
        flow.DEVICE, torch.float32
    )
    assert encode("w4")["tokens"].shape[1] == 64
    with pytest.raises(ModelError, match="lists no text_encoder"):
        without("text_encoder").check(settings_of(folder), stored=True)


def test_check_and_score_take_the_image_recipe(tmp_path):
    from antiphon.recipes import BUILT_IN
    from runtime.pictures import Image

    assert antiphon.check("image", "flow.window=[0, 10]")["first_prompt"] == "zero"
    zero = np.loadtxt(BUILT_IN["image"].with_suffix("") / "digits.csv.gz", delimiter=",")[0]
    grey = (zero[:64] * 255 / 16).astype(np.uint8).reshape(8, 8)
    (tmp_path / "0.png").write_bytes(Image.from_pixels(grey).data)
    rows = [json.dumps({"prompt": "x", "digit": digit, "image": "0.png"}) for digit in (0, 1)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    right, wrong = antiphon.score("image", tmp_path / "rows.jsonl")
    assert right["reward"] > 0.9 > 0.1 > wrong["reward"]
    assert (right["judge/reward"], wrong["judge/reward"]) == (1, 0)


def test_the_image_recipe_learns_across_a_resume_and_its_judge_agrees(cluster, tmp_path):
    antiphon.train("image", f"output={tmp_path}", "steps=2")
    run = antiphon.train("image", f"output={tmp_path}")
    first, *_, last = lines(run, "eval")
    assert max(first["reward"], first["judge/reward"]) < 0.5
    assert min(last["reward"], last["judge/reward"]) > 0.9
    assert max(line["logprob_gap"] for line in lines(run, "metrics")) < 1e-6
    assert all((run / line["media"]).is_file() for line in lines(run, "samples"))
    step = antiphon.export(run, run / "adapter")
    judged, logged = antiphon.evaluate(run / "adapter"), {e["step"]: e for e in lines(run, "eval")}
    for ours, theirs in ((judged["base"], first), (judged["trained"], logged[step])):
        assert ours["reward"] == pytest.approx(theirs["reward"], abs=1e-3)


def test_the_video_recipe_raises_its_reward_and_leaves_clips(cluster, tmp_path):
    run = antiphon.train("video", f"output={tmp_path}", "steps=12", "checkpoint.media_mb=2")
    first, *_, last = lines(run, "eval")
    assert last["reward"] > first["reward"] + 0.05
    assert 0 < sum(file.stat().st_size for file in run.glob("media/*/*.mp4")) <= 2**21
    assert len(list(run.glob("eval/*/*.mp4"))) == 24
