import asyncio
import base64
import dataclasses
import json

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

import antiphon
from runtime.audio import Audio
from runtime.config.engine import KEY_VARIABLE, EngineSettings
from runtime.engines.server.proof import server_name
from runtime.engines.server.samples import read_tokens, read_trace
from runtime.errors import (
    DataError,
    EngineError,
    NoWeightsError,
    RefitError,
    ReplicaLostError,
    TrajectoryError,
)
from runtime.families import load_family
from runtime.rewards.base import Sample
from runtime.rewards.settings import Qwen3AsrSettings
from runtime.trajectory import Prompt, Stop, Version
from tests.support.models import WRITERS, Reference
from tests.support.parts import FIRST, replay, request_of, tensors_of
from tests.support.runs import lines, write_recipe
from tests.support.servers import KEY, Server, steer, write_interpreter
from tests.support.wiring import Driver, new_policy

pytestmark = pytest.mark.slow

SECOND = Version(0, 1)
KINDS = {"higgs": "sglang-omni", "qwen3": "sglang-omni", "llama": "sglang"}


@pytest.fixture(scope="session")
def running(models):
    servers = {kind: Server(KINDS[kind], models[kind]) for kind in KINDS}
    yield servers
    for server in servers.values():
        server.child.kill()


@pytest.fixture(scope="session")
def changed(tmp_path_factory):
    return {kind: WRITERS[kind](tmp_path_factory.mktemp("changed"), seed=1) for kind in KINDS}


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)


@pytest.fixture
def server(running, kind):
    return running[kind].restarted()


@pytest.fixture
def higgs(running):
    return running["higgs"].restarted()


def attach(server, tmp_path, engine=None, **refit):
    policy = new_policy(server.folder, refit, **server.engine, **engine or {})
    return policy, Driver(server.folder, policy, folder=tmp_path, **refit)


def request_for(folder, **options):
    family, row = load_family(str(folder)), {"prompt": "w4 w9 w5"}
    tokens = np.array(family.tokenize([family.prompt_text(row)])[0], np.int32)
    return dataclasses.replace(request_of(**options), prompt=Prompt(0, row, tokens))


async def assert_serves(policy, folder, version, **options):
    request, reference = request_for(folder, **options), Reference(folder)
    samples = await policy.generate(request)
    for sample in samples:
        tokens, heat = request.prompt.tokens, request.temperature
        expected = reference.logprobs(tokens, sample.actions, sample.mask, heat).detach()
        np.testing.assert_allclose(sample.logprobs, expected, atol=1e-4, rtol=0)
        mask, stop = replay(load_family(str(folder)), sample.actions)
        assert (sample.mask == mask).all() and sample.stop == stop
        assert (sample.versions == version).all()
        assert sample.output.text is not None or sample.output.audio.waveform()[1] == 24_000
    return samples


async def test_samples_follow_refits_over_a_group_and_a_second_driver_takes_over(
    server, kind, changed, tmp_path
):
    policy, driver = attach(server, tmp_path, transport="gloo")
    with pytest.raises(NoWeightsError):
        await policy.generate(request_for(server.folder))
    await driver.publish(FIRST)
    options = {"seeds": range(2**40, 2**40 + 8), "max_length": 24, "temperature": 0.8}
    samples = await assert_serves(policy, server.folder, FIRST, **options)
    assert {sample.stop for sample in samples} == set(Stop)
    assert len({sample.actions.tobytes() for sample in samples}) > 5

    server.steer(delay=0.5)
    under_way = asyncio.create_task(assert_serves(policy, server.folder, FIRST))
    await asyncio.sleep(0.1)
    driver.tensors = tensors_of(changed[kind])
    await driver.publish(SECOND)
    await under_way
    assert "init_weights_update_group" not in server.steer(abort=2)["admin"]
    await assert_serves(policy, changed[kind], SECOND)

    driver.abandon()
    second_policy, second = attach(server, tmp_path, transport="gloo")
    await second.publish(Version(1, 0))
    await assert_serves(second_policy, server.folder, Version(1, 0))
    with pytest.raises(EngineError, match="another run"):
        await policy.generate(request_for(server.folder))
    assert server.steer()["groups"] == 1
    await second.close()
    assert server.steer()["groups"] == 0


async def test_a_silent_server_is_refitted_through_disk_and_again_after_it_restarts(
    server, kind, changed, tmp_path
):
    policy, driver = attach(server, tmp_path)
    driver.tensors = tensors_of(changed[kind])
    await driver.publish(FIRST)
    await assert_serves(policy, changed[kind], FIRST)
    assert "init_weights_update_group" not in server.steer(restart=True)["admin"]
    with pytest.raises(NoWeightsError):
        await policy.generate(request_for(server.folder))
    await driver.publish(FIRST)
    await assert_serves(policy, changed[kind], FIRST)
    (notice,) = await driver.sync.notices()
    assert "shared disk" in notice and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"skip": "body.norm.weight"}, "did not load body.norm.weight"),
        ({"lack": "backbone.model.norm.weight"}, "no tensor for body.norm.weight"),
    ],
)
@pytest.mark.parametrize("is_first", [True, False])
async def test_success_without_effect_fails_the_refit(
    higgs, changed, tmp_path, fault, message, is_first
):
    _, driver = attach(higgs, tmp_path)
    if not is_first:
        await driver.publish(FIRST)
    higgs.steer(**fault)
    driver.tensors = tensors_of(changed["higgs"])
    with pytest.raises(RefitError, match=message):
        await driver.publish(SECOND)
    assert SECOND not in driver.published
    assert "continue_generation" not in higgs.steer()["admin"]


async def test_an_unknown_name_fails_the_refit(higgs, tmp_path):
    _, driver = attach(higgs, tmp_path)
    driver.tensors["body.nrom.weight"] = driver.tensors.pop("body.norm.weight")
    with pytest.raises(RefitError, match=r"no tensor named body\.nrom\.weight"):
        await driver.publish(FIRST)
    assert not driver.published


@pytest.mark.parametrize(
    ("told", "message"),
    [
        ({"nccl_version": "2.27.5"}, "NCCL version 2.27.5 and the trainer 2.28.9"),
        ({"nccl_cumem_enable": "default"}, "CUMEM mode default and the trainer 0"),
        ({"protocol_version": 2}, "protocol 2 over nccl, and the trainer 1"),
        ({"backend": "hccl"}, "over hccl"),
        (None, "CUMEM mode 1 and the trainer 0"),
    ],
)
async def test_a_mismatch_is_refused_before_the_server_is_touched(higgs, tmp_path, told, message):
    _, driver = attach(higgs, tmp_path, {"nccl_version": "2.28.9", "nccl_cumem": 1})
    gpu = {"transports": ("ipc", "nccl"), "nccl_version": "2.28.9", "cumem": "0"}
    driver.refit._descriptors = [dataclasses.replace(driver.refit._descriptors[0], **gpu)]
    same = {"backend": "nccl", "nccl_version": "2.28.9", "nccl_cumem_enable": "0"}
    higgs.steer(descriptor=told and same | {"protocol_version": 1} | told)
    with pytest.raises(RefitError, match=message):
        await driver.publish(FIRST)
    assert set(higgs.steer()["admin"]) == {"model_info"}


async def test_a_full_queue_is_waited_out_and_a_frozen_server_stays_at_step_0(higgs, tmp_path):
    policy, driver = attach(higgs, tmp_path, {"max_batch": 2}, transport="none")
    await driver.publish(Version(2, 7))
    assert set(higgs.steer(full=5, delay=0.05)["admin"]) == {"model_info"}
    await assert_serves(policy, higgs.folder, Version(2, 0), seeds=range(6), max_length=4)
    assert higgs.steer()["most"] == 2 and driver.published == [Version(2, 7)]
    await attach(higgs, tmp_path)[1].publish(FIRST)
    with pytest.raises(RefitError, match="weights of an earlier refit"):
        await attach(higgs, tmp_path, transport="none")[1].publish(FIRST)


async def test_a_wrong_key_url_or_model_is_named(running, higgs, tmp_path, monkeypatch):
    async def refused(folder, url, message):
        policy = new_policy(folder, kind="sglang-omni", urls=[url])
        with pytest.raises(RefitError, match=message):
            await Driver(folder, policy).publish(FIRST)

    await refused(running["qwen3"].folder, higgs.url, "no stage thinker")
    gone = Server("sglang-omni", higgs.folder)
    gone.child.kill()
    await refused(higgs.folder, gone.url, "no server is ready")
    monkeypatch.setenv(KEY_VARIABLE, "wrong")
    await refused(higgs.folder, higgs.url, f"HTTP 403.* {KEY_VARIABLE}")


async def test_a_server_that_another_run_took_is_not_taken_back(higgs, tmp_path):
    (_, first), (_, second) = attach(higgs, tmp_path), attach(higgs, tmp_path)
    await first.publish(FIRST)
    await second.publish(FIRST)
    with pytest.raises(RefitError, match="another run or replica is refitting"):
        await first.publish(SECOND)


async def test_a_launched_server_is_restarted_refitted_and_stopped(
    models, changed, tmp_path, capfd, monkeypatch
):
    folder = models["higgs"]
    policy = new_policy(folder, kind="sglang-omni", python=write_interpreter(tmp_path))
    driver = Driver(folder, policy)
    await driver.publish(FIRST)
    connection = (await policy._ready())._connection
    first = connection.api.client
    process = psutil.Process(steer(first.url, crash=1)["pid"])
    assert first.key not in " ".join(process.cmdline()) and KEY_VARIABLE not in process.environ()
    assert process.environ()["NCCL_CUMEM_ENABLE"] == "0"
    assert {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}

    driver.tensors = tensors_of(changed["higgs"])
    await driver.publish(SECOND)
    await assert_serves(policy, changed["higgs"], SECOND)
    second = connection.api.client
    assert not process.is_running() and second.key != first.key

    psutil.Process(steer(second.url)["pid"]).suspend()
    with monkeypatch.context() as patch:
        patch.setattr("runtime.engines.server.process._CHECK_SECONDS", 0.1)
        connection.process._watching.cancel()
        connection.process._watching = None
        connection.process.watch()
        with pytest.raises(ReplicaLostError):
            await policy.generate(request_for(folder))
    await driver.publish(SECOND)

    process = psutil.Process(steer(connection.api.client.url)["pid"])
    await (await policy._ready()).close()
    assert not process.is_running()
    await driver.close()
    log = capfd.readouterr().err
    assert "api_key='***'" in log and first.key not in log and second.key not in log


async def test_a_server_that_cannot_start_is_blocked_or_dies_is_named(models, tmp_path):
    (python := tmp_path / "python").write_text("#!/bin/sh\necho No module named sglang; exit 1")
    python.chmod(0o755)
    policy = new_policy(models["llama"], kind="sglang", python=python)
    with pytest.raises(RefitError, match="server exited: No module named sglang"):
        await Driver(models["llama"], policy).publish(FIRST)

    server = Server("sglang", models["llama"]).restarted()
    policy, driver = attach(server, tmp_path, {"restart_timeout": 0.1})
    await driver.publish(FIRST)
    server.steer(block=600)
    impatient = new_policy(server.folder, {"timeout": 1}, **server.engine)
    with pytest.raises(RefitError, match=r"init_weights_update_group .* needs a restart"):
        await Driver(server.folder, impatient, transport="gloo").publish(FIRST)
    server.child.kill()
    with pytest.raises(ReplicaLostError):
        await policy.generate(request_for(server.folder))
    with pytest.raises(RefitError, match="did not come back"):
        await driver.publish(FIRST)


def trace_of(version, actions, reason="stop", **stream):
    stream |= {"actions": actions, "shape": np.shape(actions), "vocab_size": 10}
    info = {"omni_rollout": {"version": version, "action_streams": [stream]}}
    audio = {"data": base64.b64encode(b"wav")}
    return {"meta_info": info | {"finish_reason": {"type": reason}}, "audio": audio}


@given(st.lists(st.sampled_from([0, 0, 0, 9]), min_size=1, max_size=24))
def test_a_version_1_trace_follows_the_family_rules(models, first_codes):
    family = load_family(str(models["higgs"]))
    rows = np.where(np.arange(8) <= np.arange(len(first_codes))[:, None], 9, 8)
    rows[:, 0] = first_codes
    reply = trace_of(1, rows.tolist(), logprobs=np.full(rows.shape, -1.0).tolist())
    try:
        mask, stop = replay(family, rows)
    except TrajectoryError:
        with pytest.raises(TrajectoryError, match="goes on after its stop"):
            read_trace(reply, family, FIRST)
    else:
        sample = read_trace(reply, family, FIRST)
        assert sample.stop == stop and (sample.logprobs == -mask.sum(axis=1)).all()


def test_a_version_2_trace_keeps_its_own_mask_and_a_later_one_is_refused(models):
    family, mask = load_family(str(models["higgs"])), np.tri(3, 8, dtype=bool)
    mask[2, 0] = False
    stream = {"action_mask": mask.tolist(), "policy_logprobs": (-0.5 * mask).tolist(), "new": 1}
    sample = read_trace(trace_of(2, [[9] * 8] * 3, "length", **stream), family, FIRST)
    assert sample.logprobs.tolist() == [-0.5, -1, -1] and (sample.mask == mask).all()
    assert sample.stop == Stop.TRUNCATED and sample.output.audio == Audio(b"wav")
    with pytest.raises(TrajectoryError, match="version 3"):
        read_trace(trace_of(3, [[9] * 8] * 3, **stream), family, FIRST)
    with pytest.raises(TrajectoryError, match="differ in shape"):
        read_trace(trace_of(2, [[9] * 8] * 2, **stream), family, FIRST)


@pytest.mark.parametrize("ids", [[5, 1, 6], [5, 6], [], [5.5, 6, 7]])
def test_tokens_that_end_in_the_wrong_place_are_refused(ids):
    reply = {"meta_info": {"output_token_logprobs": [[-1.0, id] for id in ids]}}
    with pytest.raises(TrajectoryError):
        read_tokens(reply, [1, 106], 3, FIRST)


def test_experts_are_found_in_the_servers_fused_tensors():
    block = "model.layers.3.mlp."
    names = ["experts.7.up_proj.weight", "experts.7.down_proj.weight", "gate.weight"]
    held = ["experts.w13_weight", "experts.w2_weight", "gate.weight"]
    assert [server_name(f"thinker.{block}{name}") for name in names] == [block + h for h in held]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "needs either"),
        ({"urls": ["host:30000"]}, "looks like"),
        ({"urls": ["http://me:secret@host"]}, KEY_VARIABLE),
        ({"urls": ["http://a", "http://a/"]}, "distinct"),
        ({"urls": ["http://a"], "gpus": 1}, "for launched servers"),
        ({"urls": ["http://a"], "nccl_version": "2.28.9"}, "both"),
        ({"urls": ["http://a"], "kind": "embedded"}, "for servers"),
    ],
)
def test_server_settings_that_cannot_work_are_refused(settings, message):
    assert EngineSettings(kind="sglang", urls=["http://a", "http://b"]).replicas == 2
    with pytest.raises(ValidationError, match=message):
        EngineSettings(**{"kind": "sglang", **settings})


def voice(seconds):
    time = np.arange(seconds * 24_000) / 24_000
    waveform = 0.3 * np.sin(2 * np.pi * 220 * time + 40 * np.sin(6 * time))
    return Audio.from_waveform(waveform.astype(np.float32), 24_000)


async def test_remote_asr_scores_clips_alone_within_its_bound(higgs):
    settings = Qwen3AsrSettings(url=higgs.url, requests=2)
    higgs.steer(transcripts={"1": "Good morning, 2!", "2": "good evening two"}, full=2, delay=0.05)
    silence = Audio.from_waveform(np.zeros(24_000, np.float32), 24_000)
    clips = [voice(1), voice(2), voice(3), silence, voice(1)]
    reward = settings.build("cpu", False)
    scores = await reward.score([Sample("good morning two", audio=clip) for clip in clips])
    assert [score.reward for score in scores] == [1, pytest.approx(2 / 3), None, 0, 1], scores
    assert "HTTP 500" in scores[2].failure
    seen = higgs.steer(delay=1)
    assert seen["most"] == 2 and seen["languages"] == ["en"] * 4
    impatient = Qwen3AsrSettings(url=higgs.url, timeout=0.1).build("cpu", False)
    (late,) = await impatient.score([Sample("hello", audio=voice(1))])
    assert late.reward is None and "no transcript within" in late.failure
    with pytest.raises(DataError, match="does not know the language 'sw'"):
        settings.check_row("habari", {"language": "sw"})


def test_higgs_learns_through_the_server_and_leaks_no_key(cluster, higgs, tmp_path):
    import ray

    (tmp_path / "loud.py").write_text(
        "def loud(sample):\n    return float(sample.audio.waveform()[0].mean())\n"
    )
    recipe = write_recipe(
        tmp_path,
        higgs.folder,
        steps=8,
        engine=higgs.engine,
        refit={"transport": "gloo", "bucket_mb": 0.05},
        rollout={"prompts": 2, "group": 6, "max_length": 10},
        rewards=[{"kind": "python", "function": f"{tmp_path}/loud.py:loud"}],
    )
    metrics = lines(run := antiphon.train(recipe), "metrics")
    assert [line["weight_version"] for line in metrics] == list(range(8))
    assert max(line["logprob_gap"] for line in metrics) < 1e-3
    assert metrics[-1]["reward"] > metrics[0]["reward"] + 0.1

    logs = ray._private.worker._global_node.get_logs_dir_path()
    for file in (*run.rglob("*"), *type(run)(logs).rglob("*")):
        assert not file.is_file() or KEY.encode() not in file.read_bytes(), file
    commands = [process.info["cmdline"] for process in psutil.process_iter(["cmdline"])]
    assert KEY not in json.dumps(commands)

    frozen = ["refit.transport=none", "steps=3", "objective.max_stale_gap=10"]
    higgs.restarted()
    metrics = lines(antiphon.train(recipe, *frozen, f"output={tmp_path}/frozen"), "metrics")
    assert [(line["weight_version"], line["staleness"]) for line in metrics] == [
        (0, 0),
        (0, 1),
        (0, 2),
    ]
    assert metrics[0]["logprob_gap"] < 1e-3 < metrics[2]["logprob_gap"]
