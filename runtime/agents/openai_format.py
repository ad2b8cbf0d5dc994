"""OpenAI's chat completions: what a request may say, and how a reply is written."""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveInt

from runtime.trajectory import Message


def _only_text(content: Any) -> Any:
    if not isinstance(content, list):
        return "" if content is None else content
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
        raise ValueError("only text is supported")
    return "\n".join(part["text"] for part in content)


def _as_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments)


def _parsed(arguments: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        json.dumps(parsed := json.loads(arguments), allow_nan=False)
        return parsed
    return str(arguments)


class _Function(BaseModel):
    name: str
    arguments: Annotated[Any, BeforeValidator(_as_text), AfterValidator(_parsed)] = "{}"


class _ToolCall(BaseModel):
    id: str = ""
    type: Literal["function"] = "function"
    function: _Function


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_only_text)] = ""
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None

    def plain(self) -> Message:
        """As a chat template takes it."""
        given = {key: value for key, value in self.model_dump().items() if value}
        role = "system" if self.role == "developer" else self.role
        return given | {"role": role, "content": self.content}


class GymAdmission(BaseModel):
    rollout_id: str
    model_call_id: str = Field(min_length=1)
    parent_call_id: str | None = None
    prev_len: NonNegativeInt = 0
    parent_chain_hash: str | None = None


class _Offloaded(BaseModel):
    ng_capture: GymAdmission | None = None


class _TextFormat(BaseModel):
    type: Literal["text"]


class _StreamOptions(BaseModel):
    include_usage: bool = False


_Stop = Annotated[str, Field(min_length=1)]


class ChatRequest(BaseModel):
    """Sampling settings are ignored, for the recipe's hold. What would force a token is refused."""

    messages: list[ChatMessage] = Field(min_length=1)
    model: str = ""
    tools: list[dict[str, Any]] | None = None
    functions: None = None
    tool_choice: Literal["auto", "none"] | None = None
    response_format: _TextFormat | None = None
    logit_bias: Annotated[dict[str, float], Field(max_length=0)] | None = None
    structured_outputs: None = None
    guided_choice: None = None
    guided_grammar: None = None
    guided_json: None = None
    guided_regex: None = None
    continue_final_message: Literal[False] | None = None
    n: Literal[1] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[list[_Stop], Field(max_length=16)] | _Stop | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None
    chat_template_kwargs: dict[Literal["enable_thinking"], bool] | None = None
    ng_capture: GymAdmission | None = None
    offload_params: _Offloaded | None = None

    @property
    def admission(self) -> GymAdmission | None:
        return self.ng_capture or (self.offload_params or _Offloaded()).ng_capture

    @property
    def stops(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())


def completion(
    response_id: str, model: str, message: Message, is_cut_short: bool, shown: int, sampled: int
) -> dict[str, Any]:
    reason = "length" if is_cut_short else "tool_calls" if message.get("tool_calls") else "stop"
    usage = {"prompt_tokens": shown, "completion_tokens": sampled, "total_tokens": shown + sampled}
    return {
        "id": response_id,
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [{"index": 0, "message": message, "finish_reason": reason}],
        "usage": usage,
    }


def events(reply: dict[str, Any], request: ChatRequest) -> Iterator[str]:
    """A finished reply as a stream: no token may reach the agent before the call is staged."""
    (choice,) = reply["choices"]
    delta = dict(choice["message"])
    if calls := delta.get("tool_calls"):
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
    parts: list[dict[str, Any]] = [
        {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]},
    ]
    if request.stream_options and request.stream_options.include_usage:
        parts.append({"choices": [], "usage": reply["usage"]})
    head = {key: reply[key] for key in ("id", "created", "model")}
    for part in parts:
        yield f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | part)}\n\n"
    yield "data: [DONE]\n\n"
