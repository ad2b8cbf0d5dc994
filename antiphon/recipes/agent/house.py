"""An agent with two tools. It is an ordinary OpenAI client, and knows nothing of training."""

import json
import ssl
from typing import Any

from openai import AsyncOpenAI, DefaultAsyncHttpxClient

import antiphon


def _tool(name: str, description: str, argument: str) -> Any:
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


TOOLS = [
    _tool("find", "Says which room a thing is in.", "thing"),
    _tool("look", "Says which colour a room is.", "room"),
]
# A client would read the system's certificates anew, which takes longer than a whole attempt.
_TLS = ssl.create_default_context()


async def solve(task: antiphon.Task) -> str:
    messages: list[Any] = task.messages
    http = DefaultAsyncHttpxClient(verify=_TLS, trust_env=False)
    async with AsyncOpenAI(
        base_url=task.base_url, api_key=task.api_key, http_client=http
    ) as client:
        while True:
            response = await client.chat.completions.create(
                model=task.model, messages=messages, tools=TOOLS
            )
            reply = response.choices[0].message
            if not reply.tool_calls:
                return reply.content or ""
            messages.append(reply)
            for call in reply.tool_calls:
                result = _use(call, task.row)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def _use(call: Any, house: Any) -> str:
    arguments = json.loads(call.function.arguments)
    if call.function.name == "find":
        return str(house["rooms"].get(str(arguments.get("thing")), "unknown"))
    return str(house["colours"].get(str(arguments.get("room")), "unknown"))
