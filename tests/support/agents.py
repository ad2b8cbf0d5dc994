"""A gateway, a replica and a sampler in this process, and a model whose replies are scripted."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager

import numpy as np
import torch
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from transformers import AutoConfig, AutoModelForCausalLM

from actors.sampler import Sampler
from antiphon.recipes import find_recipe
from antiphon.recipes.agent.house import _TLS
from deployments.client import Local
from deployments.gateway import AgentGateway
from runtime.config.run import Settings
from runtime.engines.base import Request
from runtime.families import load_family
from runtime.storage.run_folder import RunFolder
from runtime.trajectory import Output, Prompt, Stop, Trajectory, versions_of
from tests.support.models import Reference
from tests.support.parts import FIRST
from tests.support.wiring import Driver, new_policy

# Like Qwen3's: it drops the reasoning of earlier turns, and joins neighbouring tool results.
TEMPLATE = """\
{% if tools %}<|im_start|>system
{% for tool in tools %}{{ tool.function.name }} {% endfor %}<|im_end|>
{% endif %}
{% for m in messages %}
{% if m.role == "tool" %}
{% if loop.previtem.role != "tool" %}<|im_start|>user{% endif %}[{{ m.content }}]
{%- if loop.last or loop.nextitem.role != "tool" %}<|im_end|>
{% endif %}
{% else %}<|im_start|>{{ m.role }}
{{ m.content.split("</think>")[-1] }}
{%- for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>
{%- endfor %}<|im_end|>
{% endif %}
{% endfor %}<|im_start|>assistant
"""
AGENTS = {}


def write_chat_model(folder, template=TEMPLATE):
    shutil.copytree(find_recipe("agent").with_suffix("") / "model", folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(template)
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder, initializer_range=0.15)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def client_of(task, **options):
    http = DefaultAsyncHttpxClient(verify=_TLS, trust_env=False)
    options = {"base_url": task.base_url, "api_key": task.api_key, "max_retries": 0, **options}
    return AsyncOpenAI(http_client=http, **options)


def dispatch(task):
    return AGENTS[task.row["agent"]](task)


def tool_call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


class Scripted:
    """An engine that says what it is told to, a byte a token, as no tokenizer would spell it.

    Its log-probabilities are transformers', for exactly the prompt that it was given.
    """

    def __init__(self, folder, replies):
        self.family, self._reference = load_family(str(folder)), Reference(folder)
        self.replies, self.requests = iter(replies), []

    async def generate(self, request):
        self.requests.append(request)
        if isinstance(text := next(self.replies), Exception):
            raise text
        ids = [i for letter in self.family.tokenize(list(text)) for i in letter]
        actions = np.int32([*ids, *self.family.stop_ids])[: request.max_length, None]
        mask, stop = actions >= 0, Stop.FINISHED if len(actions) > len(ids) else Stop.TRUNCATED
        logprobs = self._reference.logprobs(request.prompt.tokens, actions, mask).detach().numpy()
        output = Output(text[: len(actions)])
        return [Trajectory(actions, mask, logprobs, versions_of(FIRST, len(mask)), stop, output)]


@asynccontextmanager
async def stage(folder, model, replies=None, max_length=200, **agent):
    """Yields a function that plays one attempt. With no `replies`, the real engine generates."""
    agent = agent if "url" in agent else {"function": "tests.support.agents:dispatch", **agent}
    settings = Settings(
        output=folder, model={"path": str(model)}, data={"train": folder}, agent=agent
    )
    policy, gateway = new_policy(model), AgentGateway(settings.agent, settings.model, {})
    await gateway.ready()
    await Driver(model, policy).publish(FIRST)
    if replies is not None:
        policy._engine = asyncio.ensure_future(asyncio.sleep(0, Scripted(model, replies)))
    caller = Local(None)
    apps = {"policy-0": Local(policy), "agent": Local(gateway)}
    caller.target = sampler = Sampler(settings, apps, None, caller)

    async def play(function=None, seed=0, **row):
        AGENTS[id(function)] = function
        prompt = Prompt(0, {"prompt": "hello", "agent": id(function), **row}, np.int32([]))
        return await sampler.play(Request(prompt, (seed,), max_length, 1.0), play.staging)

    play.staging, play.engine = RunFolder(folder).ledger.staging(0), await policy._engine
    play.gateway = await gateway._gateway
    try:
        yield play
    finally:
        await play.gateway.close()
