import os
import socket
import sys
from contextlib import suppress

import pytest
import requests

import antiphon
from runtime.config.engine import KEY_VARIABLE
from runtime.errors import EngineError, RefitError, ReplicaLostError, SettingsError, TrainingError
from runtime.families.flow.h3 import MiniMaxH3
from runtime.processes import Child
from tests.support import flow
from tests.support.flow import new_engine, new_trainer, publish, request_of, roll_out, take_step
from tests.support.runs import lines, wait_until
from tests.support.servers import KEY, ROOT, steer, write_interpreter

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("without_megatron")]


@pytest.fixture(scope="module")
def urls(pipelines):
    children, urls = [], {}
    variables = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
    for kind, folder in pipelines.items():
        with socket.create_server(("127.0.0.1", 0)) as spare:
            port = str(spare.getsockname()[1])
        command = [sys.executable, "-m", "tests.support.diffusion_server"]
        command += ["--model-path", str(folder), "--port", port]
        children.append(Child(command, variables | {"SGLANG_ADMIN_API_KEY": KEY}))
        urls[kind] = f"http://127.0.0.1:{port}"

    def are_up():
        assert not [child.last_words() for child in children if not child.is_alive]
        with suppress(requests.ConnectionError):
            return [steer(url) for url in urls.values()]

    wait_until(are_up)
    yield urls
    for child in children:
        child.kill()


@pytest.fixture
def served(pipelines, urls, monkeypatch):
    """Returns settings, a trainer and its engine, after one large step."""
    monkeypatch.setenv(KEY_VARIABLE, KEY)

    async def start(kind):
        steer(urls[kind])
        server = {"kind": "sglang-diffusion", "urls": [urls[kind]]}
        settings = flow.settings_of(pipelines[kind], flow={"seconds": 4}, engine=server)
        trainer, engine = new_trainer(settings), new_engine(settings)
        await publish(trainer, engine)
        assert take_step(trainer, settings, await roll_out(engine, groups=1))["logprob_gap"] < 1e-6
        await publish(trainer, engine, 1)
        return settings, trainer, engine

    return start


@pytest.mark.parametrize("kind", flow.WRITERS)
async def test_the_server_computes_with_the_adapter_what_peft_does(served, kind):
    settings, trainer, engine = await served(kind)
    groups = await roll_out(engine, 1, groups=2)
    assert take_step(trainer, settings, groups)["logprob_gap"] < 1e-6
    first, second = groups[0].samples[:2]
    assert first.context["prompt/tokens"] is second.context["prompt/tokens"]
    made = (await engine.generate(request_of(0, count=1, epoch=None)))[0].output
    shape = made.video.frames().shape if kind == "h3" else made.image.pixels().shape
    assert shape == ((107, 32, 64, 3) if kind == "h3" else (16, 8, 3))


async def test_without_the_swap_of_h3s_halves_the_gap_check_fails(served, monkeypatch):
    monkeypatch.setattr(MiniMaxH3, "served_adapter", lambda _, adapter: adapter)
    settings, trainer, engine = await served("h3")
    with pytest.raises(TrainingError, match="max_gap"):
        take_step(trainer, settings, await roll_out(engine, 1, groups=1))


async def test_a_restarted_server_gets_the_adapter_and_a_skipped_layer_fails(served, urls):
    settings, trainer, engine = await served("sd3")
    for when in ("restarts", "has_restarted"):
        steer(urls["sd3"], **{when: True})
        with pytest.raises(ReplicaLostError):
            await engine.generate(request_of(0))
        groups = await roll_out(engine, 1, groups=1)
        assert take_step(trainer, settings, groups)["logprob_gap"] < 1e-6
        await publish(trainer, engine, 1)
    steer(urls["sd3"], lacks="transformer_blocks.0.attn.to_q")
    with pytest.raises(RefitError, match=r"sent 15 LoRA layers.*Updated 14 .*skipped 1"):
        await publish(trainer, engine, 2)


async def test_a_failed_sample_is_tried_three_times(served, urls):
    *_, engine = await served("sd3")
    steer(urls["sd3"], fails=2)
    assert len(await engine.generate(request_of(0, count=1))) == 1
    steer(urls["sd3"], fails=3)
    with pytest.raises(EngineError, match="HTTP 500"):
        await engine.generate(request_of(0, count=1))


async def test_a_launched_server_is_started_again_whenever_it_is_lost(pipelines, tmp_path):
    server = {"kind": "sglang-diffusion", "python": write_interpreter(tmp_path, "diffusion_server")}
    settings = flow.settings_of(pipelines["sd3"], engine=server, refit={"timeout": 5})
    trainer, engine = new_trainer(settings), new_engine(settings)
    process = engine._server.process

    async def check(step):
        groups = await roll_out(engine, step, groups=1)
        assert take_step(trainer, settings, groups)["logprob_gap"] < 1e-6

    assert (await engine.describe()).drains
    await publish(trainer, engine, 0)
    await check(0)
    await publish(trainer, engine, 1)
    steer(process.client.url, unhealthy=True)
    with pytest.raises(ReplicaLostError, match="no longer healthy"):
        await engine.generate(request_of(0))
    await check(1)
    steer(process.client.url, blocks=True)
    with pytest.raises(ReplicaLostError, match="so it was stopped"):
        await publish(trainer, engine, 2)
    await engine.describe()
    steer(process.client.url, unhealthy=True)
    await engine.describe()
    await publish(trainer, engine, 2)
    await check(2)
    await engine.close()
    assert not process.is_alive


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("flow.seconds=1", "at least 4"),
        ("rollout.max_staleness=1", "only the weights that sampled"),
    ],
)
def test_check_refuses_what_the_server_cannot_do(override, message):
    server = "engine={kind: sglang-diffusion, urls: ['http://127.0.0.1:1']}"
    with pytest.raises(SettingsError, match=message):
        antiphon.check("video", server, "flow.seconds=4", override)


def test_a_run_trains_h3_over_http(cluster, pipelines, urls, tmp_path, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, KEY)
    run = antiphon.train(
        "video",
        *(f"output={tmp_path}", f"model.path={pipelines['h3']}", "steps=2", "eval.samples=1"),
        *("flow.seconds=4", "flow.aspect_ratio=16:9", "flow.steps=4", "flow.eval_steps=2"),
        *("rollout.group=2", "objective.max_gap=1e-6"),
        f"engine={{kind: sglang-diffusion, urls: ['{urls['h3']}']}}",
    )
    assert [line["grad_norm"] > 0 for line in lines(run, "metrics")] == [True, True]
    assert all(line["media"].endswith(".mp4") for line in lines(run, "samples"))
