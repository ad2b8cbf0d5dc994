import base64
import datetime
import re

import pytest
from aiohttp import web

from runtime.audio import Audio
from runtime.rewards.base import Sample
from runtime.rewards.settings import HttpSettings

SAMPLES = [
    Sample("a", "<b>é", row={"day": datetime.date(2000, 1, 2)}),
    Sample("b", audio=Audio(b"\0RIFF")),
]


@pytest.fixture
async def scored(monkeypatch):
    monkeypatch.setenv("ANTIPHON_REWARD_KEY", "secret\n")
    runners = []

    async def score(handler, **settings):
        app = web.Application()
        app.router.add_post("/v1/judge", handler)
        runners.append(web.AppRunner(app, shutdown_timeout=0.01))
        await runners[-1].setup()
        await web.TCPSite(runners[-1], "127.0.0.1", 0).start()
        url = f"http://127.0.0.1:{runners[-1].addresses[0][1]}/v1/judge"
        reward = HttpSettings(url=url, **settings)
        assert "secret" not in reward.model_dump_json() + repr(reward)
        return await reward.build("cpu", False).score(SAMPLES)

    yield score
    for runner in runners:
        await runner.cleanup()


async def test_a_scorer_gets_the_group_and_the_key_and_a_full_queue_is_waited_out(scored):
    seen = []

    async def handler(request):
        seen.append((request.headers["Authorization"], await request.json()))
        return web.json_response({"rewards": [0.5, None]}, status=200 if seen[1:] else 503)

    assert [score.reward for score in await scored(handler)] == [0.5, None]
    key, body = seen[-1]
    first, second = body["samples"]
    assert key == "Bearer secret" and base64.b64decode(second["audio"]) == b"\0RIFF"
    assert (first["completion"], first["row"]) == ("<b>é", {"day": "2000-01-02"})


@pytest.mark.parametrize(
    ("status", "text", "failure"),
    [
        (500, "no secret here", "HTTP 500.*no \\*\\*\\* here"),
        (401, "", "Set ANTIPHON_REWARD_KEY"),
        (200, '{"rewards": [1]}', "no list of 2"),
        (200, '{"rewards": ["1", NaN]}', "sent"),
        (503, "", "did not answer"),
    ],
)
async def test_no_failure_of_a_scorer_becomes_a_reward(scored, status, text, failure):
    async def handler(request):
        return web.Response(status=status, text=text)

    for score in await scored(handler, timeout=0.3 if status == 503 else 60):
        assert score.reward is None and re.search(failure, score.failure)
