"""The two kinds of agent: a Python function, and a NeMo Gym agent behind a URL."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from runtime.config.agent import AgentSettings
from runtime.errors import EngineError
from runtime.http_client import Client, as_json
from runtime.trajectory import Message, Row
from runtime.user_calls import Failure, call_apart
from runtime.user_code import load_function


@dataclass(frozen=True)
class Task:
    """What an agent is given for one attempt."""

    messages: list[Message]
    """The row's prompt, as a chat. It is the attempt's own copy, as is `row`."""
    row: Row
    base_url: str
    api_key: str = field(repr=False)
    """It works only at this `base_url`, and only until the agent returns."""
    seed: int
    """For the agent's own random choices. Each attempt has its own, and a rerun repeats it."""
    model: str = "policy"

    @classmethod
    def of(cls, row: Row, base_url: str, api_key: str, seed: int) -> "Task":
        row, prompt = copy.deepcopy(row), copy.deepcopy(row["prompt"])
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return cls(messages, row, base_url, api_key, seed)


Player = Callable[[Task, str], Awaitable[object]]
"""Takes the attempt's id too. Gives a reward, a completion, None or a `Failure`."""


def player_of(settings: AgentSettings) -> Player:
    if settings.url:
        client = Client(settings.url.removesuffix("/run"))
        return lambda task, attempt: _run_on_gym(client, task, attempt)
    assert settings.function
    function = load_function(settings.function, "agent", "task")
    return lambda task, _: call_apart(function, task, own_loop=True)


async def _run_on_gym(client: Client, task: Task, attempt: str) -> object:
    row = {"responses_create_params": {"input": task.messages}, **task.row}
    body = row | {"_ng_rollout_id": attempt}
    del body["prompt"]
    body.pop("_ng_attempt_index", None)  # Gym would add it to the id.
    try:
        reply = (await client.send("POST", "/run", None, data=as_json(body))).json()
    except EngineError as error:
        return Failure(str(error))
    reward = reply.get("reward") if isinstance(reply, dict) else None
    return reward if isinstance(reward, int | float) else Failure(f"{client.url} sent no `reward`")
