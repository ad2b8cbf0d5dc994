"""The real `openai` client against the gateway, and what the trainer makes of its calls."""

import asyncio
import contextlib
import socket
import threading

import aiohttp
import numpy as np
import openai
import pytest
from aiohttp import web

import antiphon
from antiphon.recipes.agent.house import TOOLS
from runtime.agents import gateway
from runtime.agents.chat import read_reply
from runtime.config.train import ObjectiveSettings
from runtime.errors import EngineError, ReplicaLostError
from runtime.training.grpo import GrpoStep
from runtime.trajectory import Group, Prompt, Stop
from tests.support.agents import TEMPLATE, client_of, stage, tool_call, write_chat_model
from tests.support.models import Reference
from tests.support.parts import new_trainer
from tests.support.runs import lines

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


async def ask(task, messages=HELLO, **options):
    async with client_of(task) as client:
        reply = await client.chat.completions.create(model=task.model, messages=messages, **options)
    return reply.choices[0]


def trained_on(model, *attempts):
    """Returns the metrics of one step on the attempts, as a group."""
    step = GrpoStep(new_trainer(model, lr=0), ObjectiveSettings(), 1.0, 1)
    step.learn([Group.joining(0, 0, Prompt(0, {}, np.int32([])), attempts)])
    return step.finish()


def sampled_text(engine, sample):
    return engine.family.tokenizer.decode(sample.actions[sample.mask].tolist())


async def test_reasoning_and_parallel_tools_train_once_in_the_context_they_were_sampled_in(
    tmp_path, chat_model
):
    calls = tool_call("find", thing="lamp") + tool_call("find", thing="piano")
    replies = [f"<think>both</think>{calls}", "<think>so</think>attic", "yes"]

    async def agent(task):
        first = await ask(task, tools=TOOLS)
        assert first.finish_reason == "tool_calls" and first.message.reasoning_content == "both"
        history = [*HELLO, first.message.model_dump(exclude={"reasoning_content"})]
        for call, room in zip(first.message.tool_calls, ("attic", "hall"), strict=True):
            history.append({"role": "tool", "tool_call_id": call.id, "content": room})
        history += [(await ask(task, history, tools=TOOLS)).message, *HELLO]
        return float((await ask(task, history, tools=TOOLS)).message.content == "yes")

    async with stage(tmp_path, chat_model, replies) as play:
        played = await play(agent)
    (sample,), engine = played.samples, play.engine
    assert played.scores[0].reward == 1 and len(played.manifest) == 3
    assert sampled_text(engine, sample) == "".join(f"{reply}<|im_end|>" for reply in replies)
    assert list(sample.parents) == list(range(-1, len(sample) - 1))
    shown = engine.family.tokenizer.decode(engine.requests[1].prompt.tokens.tolist())
    assert shown.endswith(
        f"{replies[0]}<|im_end|>\n<|im_start|>user[attic][hall]<|im_end|>\n<|im_start|>assistant"
    )
    assert trained_on(chat_model, played)["logprob_gap_max"] < 1e-4


async def test_retries_forks_rewrites_and_sub_agents_give_the_gradient_of_whole_rows(
    tmp_path, chat_model
):
    async def agent(task):
        lost, kept = await ask(task), await ask(task)
        assert lost.message.content != kept.message.content
        history = [*HELLO, kept.message]
        await asyncio.gather(
            ask(task, [*history, {"role": "user", "content": "left"}]),
            ask(task, [*history, {"role": "user", "content": "right"}]),
            ask(task, [*HELLO, {"role": "assistant", "content": "in short"}, *HELLO]),
            ask(task, [{"role": "developer", "content": "you help"}, *HELLO]),
        )
        return task.seed

    async with stage(tmp_path, chat_model, max_length=5) as play:
        attempts = [await play(agent, seed) for seed in (0, 1)]
        again = await play(agent, 1)
    np.testing.assert_equal(again.samples[0].actions, attempts[1].samples[0].actions)
    reference, loss = Reference(chat_model), 0
    for attempt, advantage in zip(attempts, (-(0.5**0.5), 0.5**0.5), strict=True):
        assert sum(row["parent_call_id"] is not None for row in attempt.manifest) == 2
        tokens = {None: []}
        for row in attempt.manifest:
            call = play.staging.read(row["staging_key"])
            prompt, actions = tokens[call.parent_call_id] + call.shown, np.c_[call.sampled]
            tokens[call.model_call_id] = prompt + call.sampled
            loss -= advantage * reference.logprobs(prompt, actions, actions >= 0).sum()
    (loss / sum(attempt.samples[0].length for attempt in attempts)).backward()
    expected = sum(p.grad.square().sum() for p in reference.parameters.values()) ** 0.5
    metrics = trained_on(chat_model, *attempts)
    assert metrics["logprob_gap_max"] < 1e-4
    assert metrics["grad_norm"] == pytest.approx(float(expected), rel=1e-4)


async def test_a_stream_a_stop_string_and_a_cut_off_turn(tmp_path, chat_model):
    async def agent(task):
        async with client_of(task) as client:
            options = {"tools": TOOLS, "stream_options": {"include_usage": True}}
            async with client.chat.completions.stream(
                model="", messages=HELLO, **options
            ) as stream:
                whole = await stream.get_final_completion()
        (call,) = whole.choices[0].message.tool_calls
        assert call.function.arguments == '{"room": "hall"}' and whole.usage.completion_tokens
        assert (await ask(task, stop=["Seen:"])).message.content == "act "
        short = await ask(task, max_tokens=3, temperature=0, top_p=0.1)
        assert (short.message.content, short.finish_reason) == ("abc", "length")
        await ask(task, [*HELLO, short.message, *HELLO])
        return 1

    replies = [tool_call("look", room="hall"), "act Seen: invented", "abcdef", "ok"]
    async with stage(tmp_path, chat_model, replies) as play:
        played = await play(agent)
    assert played.scores[0].reward == 1, played.scores
    assert "invented" not in sampled_text(play.engine, played.samples[0])
    last = play.engine.requests[-1]
    assert "abc<|im_end|>\n" in play.engine.family.tokenizer.decode(last.prompt.tokens.tolist())
    assert {request.temperature for request in play.engine.requests} == {1}
    assert trained_on(chat_model, played)["logprob_gap_max"] < 1e-4


async def test_bad_requests_are_refused_and_a_key_works_only_for_its_running_attempt(
    tmp_path, chat_model
):
    picture = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    tasks = []

    async def agent(task):
        tasks.append(task)
        for options, status, message in [
            ({"n": 2}, 400, "n: "),
            ({"tool_choice": "required"}, 400, "tool_choice"),
            ({"response_format": {"type": "json_object"}}, 400, "response_format"),
            ({"logit_bias": {"5": 100}}, 400, "logit_bias"),
            ({"extra_body": {"guided_choice": ["a"]}}, 400, "guided_choice"),
            ({"messages": picture}, 400, "only text"),
            ({"messages": [{"role": "user", "content": "x" * 20_000}]}, 413, "body size"),
        ]:
            with pytest.raises(openai.APIStatusError, match=message) as refusal:
                await ask(task, **options)
            assert refusal.value.status_code == status
        for wrong in [{"api_key": "guess"}, *({"api_key": t.api_key} for t in tasks[:-1])]:
            with pytest.raises(openai.AuthenticationError):
                await client_of(task, **wrong).models.list()
        return len((await ask(task)).message.content)

    async with stage(tmp_path, chat_model, ["a", "bb"], max_body_mb=0.01) as play:
        assert [(await play(agent)).scores[0].reward for _ in range(2)] == [1, 2]
        with pytest.raises(openai.AuthenticationError):
            await ask(tasks[0])
    assert tasks[0].base_url.startswith("http://127.0.0.1:") and "api_key" not in repr(tasks[0])


@pytest.mark.parametrize(("limit", "calls"), [({"max_turns": 3}, 3), ({"max_tokens": 40}, 2)])
async def test_an_agent_that_runs_into_a_limit_gets_the_lowest_reward(
    tmp_path, chat_model, limit, calls
):
    async def endless(task):
        history = list(HELLO)
        while True:
            history += [(await ask(task, history)).message, *HELLO]

    async with stage(tmp_path, chat_model, ["more"] * 9, lowest_reward=-1, **limit) as play:
        played = await play(endless)
    assert (played.scores[0].reward, played.samples[0].stop) == (-1, Stop.TRUNCATED)
    assert len(played.manifest) == calls and len(played.samples[0]) <= limit.get("max_tokens", 99)


async def test_a_forfeit_is_never_better_than_a_sibling_and_a_later_crash_is_none(
    tmp_path, chat_model
):
    async def overruns(task):
        await ask(task)
        await ask(task)

    async def winds_up(task):
        with contextlib.suppress(openai.BadRequestError):
            await overruns(task)
        return -3 / task.seed

    async with stage(tmp_path, chat_model, ["ok"] * 3, max_turns=1) as play:
        attempts = [await play(overruns), await play(winds_up, 1), await play(winds_up, 0)]
    assert [s.reward for s in Group.joining(0, 0, None, attempts).scores] == [-3, -3, None]
    async with stage(tmp_path, chat_model, ["ok"], max_turns=1, on_error="lowest") as play:
        assert (await play(winds_up, 0)).scores[0].reward == 0


async def test_a_retry_takes_over_the_call_that_its_client_gave_up(tmp_path, chat_model):
    began, retried = threading.Event(), threading.Event()

    async def impatient(task):
        first = asyncio.create_task(ask(task))
        await asyncio.to_thread(began.wait)
        first.cancel()
        await asyncio.to_thread(retried.wait)
        return len((await ask(task)).message.content)

    async with stage(tmp_path, chat_model, ["long"], max_turns=1) as play:
        generate = play.engine.generate

        async def slowly(request):
            began.set()
            (opened,) = play.gateway._open.values()
            while opened.handlers:
                await asyncio.sleep(0.01)
            retried.set()
            return await generate(request)

        play.engine.generate = slowly
        assert (await play(impatient)).scores[0].reward == 4


@pytest.mark.parametrize("stream", [False, True])
async def test_a_slow_reply_keeps_its_client_waiting_and_no_proxy_sees_it(
    tmp_path, chat_model, monkeypatch, stream
):
    monkeypatch.setattr(gateway, "_KEEP_ALIVE_SECONDS", 0.01)
    has_headers = threading.Event()

    async def agent(task):
        async with openai.AsyncOpenAI(base_url=task.base_url, api_key=task.api_key) as client:
            create = client.chat.completions.with_streaming_response.create
            async with create(model="", messages=HELLO, stream=stream, timeout=30) as response:
                await asyncio.sleep(0.05)
                has_headers.set()
                reply = await response.parse()
                if stream:
                    return "".join([chunk.choices[0].delta.content or "" async for chunk in reply])
                return reply.choices[0].message.content

    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "example.invalid")
        async with stage(tmp_path, chat_model, ["slow"]) as play:
            generate = play.engine.generate

            async def slowly(request):
                assert await asyncio.to_thread(has_headers.wait, 60)
                return await generate(request)

            play.engine.generate = slowly
            played = await play(agent)
    assert played.samples[0].output.text == "slow" and "no number" in played.scores[0].failure


@pytest.mark.parametrize("opener", ["template", "model"])
async def test_unfinished_reasoning_is_neither_an_answer_nor_a_call(tmp_path, opener):
    template = TEMPLATE.rstrip() + ("<think>" if opener == "template" else "")
    draft = f"42? {tool_call('find')}"

    async def agent(task):
        message = (await ask(task, tools=TOOLS)).message
        assert (message.content, message.tool_calls) == ("", None)
        return float(message.reasoning_content == draft)

    model = write_chat_model(tmp_path / "model", template)
    async with stage(tmp_path, model, [("<think>" if opener == "model" else "") + draft]) as play:
        (score,) = (await play(agent)).scores
    assert score.reward == 1, score


async def test_a_result_far_past_the_context_is_a_limit_like_any_other(tmp_path, chat_model):
    async def agent(task):
        first = await ask(task)
        await ask(task, [*HELLO, first.message, {"role": "user", "content": "x " * 10**6}])

    async with stage(tmp_path, chat_model, ["ok"], lowest_reward=-1) as play:
        played = await play(agent)
    assert (played.scores[0].reward, played.samples[0].stop) == (-1, Stop.TRUNCATED)


async def test_shared_history_counts_once_and_reasoning_tells_like_replies_apart(
    tmp_path, chat_model
):
    async def agent(task):
        long = [{"role": "user", "content": "x" * 100}]
        first, _ = await ask(task, long), await ask(task, long)
        history = [*long, first.message, *HELLO]
        await ask(task, history)
        history[1] = {"role": "assistant", "content": "edited"}
        return len(await asyncio.gather(ask(task, history), ask(task, history)))

    replies = ["<think>A</think>7", "<think>B</think>7", *"abc"]
    async with stage(tmp_path, chat_model, replies, max_tokens=230) as play:
        assert (await play(agent)).scores[0].reward == 2
    assert ">A<" in play.engine.family.tokenizer.decode(play.engine.requests[2].prompt.tokens)


async def test_an_agents_own_failure_is_no_reward_and_blocking_stops_no_other(tmp_path, chat_model):
    released = threading.Event()

    async def blocks(task):
        released.wait()

    async def raises(task):
        await ask(task)
        raise OSError("the tool is away")

    def works(task):
        return len(asyncio.run(ask(task)).message.content)

    async with stage(tmp_path, chat_model, ["ok"] * 2) as play:
        blocked = asyncio.create_task(play(blocks))
        agents = raises, works, lambda task: 1
        failed, worked, silent = [(await play(agent)).scores[0] for agent in agents]
        assert not blocked.done()
        blocked.cancel()
    async with stage(tmp_path, chat_model, [], timeout=0.05) as play:
        late = (await play(blocks)).scores[0]
    released.set()
    assert worked.reward == 2 and {failed.reward, silent.reward, late.reward} == {None}
    assert "the tool is away" in failed.failure and "no call" in silent.failure
    assert "agent.timeout" in late.failure


async def test_an_engines_death_costs_only_the_call_in_flight_and_a_killer_is_named(
    tmp_path, chat_model
):
    async def agent(task):
        first = await ask(task)
        return len((await ask(task, [*HELLO, first.message, *HELLO])).message.content)

    died = ReplicaLostError("it died")
    async with stage(tmp_path, chat_model, ["a", died, "bcd", *[died] * 4]) as play:
        played = await play(agent)
        assert played.scores[0].reward == 3 and len(played.manifest) == 2
        with pytest.raises(EngineError, match=r"died 4 times on prompt 0.*data\.skip=\[0\]"):
            await play(agent)


async def test_tools_are_refused_where_the_template_would_ignore_them(tmp_path):
    model = write_chat_model(
        tmp_path / "model", "{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    async with stage(tmp_path, model, []) as play:
        played = await play(lambda task: ask(task, tools=TOOLS))
    assert "template does not show tools" in played.scores[0].failure


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ('{"name": "find", "parameters": {}}', "find"),
        ('so <tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>', "look"),
        ('<tool_call>{"name": "find", "arguments": </tool_call>', None),
        ('<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>', None),
        (f"<think>{tool_call('find')}</think>no", None),
        (f"<think>{tool_call('find')} or", None),
        (tool_call("find", thing="<think></think>"), "find"),
        ('{"name": "find", "parameters": {"thing": "<think>"}}', "find"),
        (f"<think>so</think>{tool_call('find', thing='</think>')}", "find"),
        (tool_call("find", thing=float("nan")), None),
    ],
)
def test_only_a_well_formed_call_is_one(text, name):
    calls = read_reply(text, "", may_call=True).get("tool_calls", [])
    assert [call["function"]["name"] for call in calls] == [name] * bool(name)


async def test_a_gym_agent_names_its_parents_and_is_given_commit_coordinates(tmp_path, chat_model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    seen = []

    async def post(messages, **admission):
        url, body = f"http://127.0.0.1:{port}/v1/chat/completions", {"messages": messages}
        async with aiohttp.request("POST", url, json=body | {"ng_capture": admission}) as reply:
            seen.append(reply.status)
            return await reply.json()

    async def run(request):
        row = await request.json()
        own, messages = (
            {"rollout_id": row["_ng_rollout_id"]},
            row["responses_create_params"]["input"],
        )
        first = (await post(messages, **own, model_call_id="../1"))["ng_commit_coords"]
        # Gym converts a reply there and back, so the gateway would not know it by its text.
        messages += [{"role": "assistant", "content": "changed"}, *HELLO]
        child = {"model_call_id": "2", "parent_call_id": "../1", "prev_len": first["cum_len"]}
        await post(messages, **own, **child, parent_chain_hash="0" * 64)
        await post(messages, rollout_id="guess", model_call_id="2")
        second = await post(messages, **own, **child, parent_chain_hash=first["chain_hash"])
        return web.json_response({"reward": second["ng_commit_coords"]["prev_len"]})

    app = web.Application()
    app.router.add_post("/run", run)
    await (runner := web.AppRunner(app)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/run"
    async with stage(tmp_path, chat_model, ["a", "b"], url=url, port=port) as play:
        played = await play()
    await runner.cleanup()
    assert seen == [200, 400, 401, 200]
    assert (
        played.scores[0].reward == played.manifest[0]["cum_len"] == played.manifest[1]["prev_len"]
    )


def test_the_agent_recipe_learns_through_the_openai_client(cluster, tmp_path):
    shorter = "steps=24", "rollout.max_staleness=1", "eval.samples=4"
    gentler = "train.lr=4.0e-4", "train.warmup_steps=4"
    run = antiphon.train("agent", f"output={tmp_path}", *shorter, *gentler)
    before, after = lines(run, "eval")
    assert after["reward"] > before["reward"] + 0.1
    assert lines(run, "metrics")[0]["logprob_gap_max"] < 1e-4
    solved = next(sample for sample in lines(run, "samples") if sample["reward"] == 1)
    assert [message["role"] for message in solved["messages"]].count("tool") == 2
    assert not list(run.glob("ledger/*/staged/*"))
