"""Between a text model's tokens and an agent's messages."""

import bisect
import json
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from runtime.data.dataset import refuse_hopeless
from runtime.errors import DataError, ModelError
from runtime.trajectory import Ids, Message, Output, Stop, Trajectory

if TYPE_CHECKING:
    from runtime.families.text import Text

# SGLang keeps the last few positions for itself.
_SPARE_POSITIONS = 8
# Agents, Gym's too, know these words as the signal to wind up.
LIMIT = "context length exceeded"
_MARK = uuid.uuid4().hex
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


class LimitError(DataError):
    """Its message begins with `LIMIT`, by which the error that an agent passes on is known too."""

    def __str__(self) -> str:
        return f"{LIMIT}: {self.args[0]}"


class Conversation(NamedTuple):
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    options: Mapping[Any, bool] | None = None
    """For the template."""


class Chat:
    def __init__(self, family: "Text") -> None:
        if family.tokenizer.chat_template is None:
            raise ModelError(f"an agent needs a chat template, and {family.folder} has none")
        self._family, self.context = family, family.backbone.context - _SPARE_POSITIONS

    def opening(self, conversation: Conversation) -> Ids:
        """The prompt of a call that continues no other."""
        return self._tokenize(self._render(conversation))

    def continuation(self, conversation: Conversation, reply: int, before: Ids) -> Ids:
        """The tokens up to and with message `reply` are `before`. Only the rest is tokenised."""
        messages = list(conversation.messages)
        messages[reply] = {"role": "assistant", "content": _MARK}
        _, found, rest = self._render(conversation._replace(messages=messages)).rpartition(_MARK)
        if not found:
            raise DataError("the model's chat template leaves out the assistant's earlier replies")
        ids, ends = self._tokenize(rest.lstrip()), self._family.stop_ids
        if not len(ids) or ids[0] not in ends:
            return np.append(before, self._tokenize(rest))
        # The template ends the turn, which the model has done itself unless it was cut short.
        return np.append(before, ids[1:] if before[-1] in ends else ids)

    def cut(self, sample: Trajectory, stops: Sequence[str]) -> Trajectory:
        """Ends the sample with the token that completes a stop string, and its text before it."""
        pattern = re.compile("|".join(map(re.escape, stops)))

        def said(steps: int) -> str:
            ids = sample.actions[:steps, 0].tolist()
            return str(self._family.tokenizer.backend_tokenizer.decode(ids))

        lengths = range(len(sample) + 1)
        end = bisect.bisect(lengths, False, key=lambda steps: bool(pattern.search(said(steps))))
        if end > len(sample):
            return sample
        return Trajectory(
            sample.actions[:end],
            sample.mask[:end],
            sample.logprobs[:end],
            sample.versions[:end],
            Stop.FINISHED,
            Output(pattern.split(said(end))[0]),
        )

    def hides_text(self, sample: Trajectory) -> bool:
        """Whether it ended on a stop string, which its tokens hold and its text does not."""
        return sample.stop == Stop.FINISHED and sample.actions[-1, 0] not in self._family.stop_ids

    def opens_reasoning(self, prompt: Ids) -> bool:
        """Some templates write the `<think>` themselves."""
        ending = self._family.tokenizer.backend_tokenizer.decode(prompt[-16:].tolist())
        return str(ending).rstrip().endswith("<think>")

    def _render(self, conversation: Conversation) -> str:
        if conversation.tools and not self._calls_tools:
            raise DataError(
                "the model's chat template does not show tools, or writes calls neither as "
                "<tool_call>{JSON}</tool_call> nor as bare JSON"
            )
        return self._family.chat_text(*conversation)

    def _tokenize(self, text: str) -> Ids:
        try:
            refuse_hopeless(text, self.context)
        except DataError as error:
            raise LimitError(str(error)) from None
        ids = np.array(self._family.tokenize([text])[0], np.int32)
        if ids.max(initial=0) >= self._family.choices:
            raise DataError("the messages hold a token that the model lacks")
        return ids

    @cached_property
    def _calls_tools(self) -> bool:
        """Whether a call that the template writes is one that `read_reply` finds."""
        parameters = {"type": "object", "properties": {"x": {"type": "string", "description": ""}}}
        offered = {"name": _MARK, "description": "", "parameters": parameters}
        tools = [{"type": "function", "function": offered}]
        call = {"id": "call00000", "function": {"name": "probe", "arguments": {"x": "y"}}}
        asked: list[Message] = [{"role": "user", "content": "?"}]
        answered = [*asked, {"role": "assistant", "content": "", "tool_calls": [call]}]
        with suppress(DataError):
            prompt = self._family.chat_text(asked, tools).rstrip().removesuffix("<think>")
            reply = self._family.chat_text(answered, tools).removeprefix(prompt)
            ids = self._family.tokenize([reply])[0]
            end = next((at for at, i in enumerate(ids) if i in self._family.stop_ids), len(ids))
            said = self._family.tokenizer.backend_tokenizer.decode(ids[:end])
            return _MARK in prompt and "tool_calls" in read_reply(said, "", may_call=True)
        return False


def read_reply(text: str, stem: str, *, may_call: bool, is_reasoning: bool = False) -> Message:
    """Splits off reasoning, even if unfinished, and calls. One that is malformed stays text."""
    message: Message = {"role": "assistant", "content": text}
    if is_reasoning or text.lstrip().startswith("<think>"):
        reasoning, _, text = text.partition("</think>")
        message["content"] = text.lstrip()
        message["reasoning_content"] = reasoning.strip().removeprefix("<think>").strip()
    tagged = _TAGGED_CALL.findall(text)
    functions = list(map(_function, tagged or [text]))
    if may_call and all(functions):
        message["content"] = (_TAGGED_CALL.sub("", text).strip() if tagged else "") or None
        message["tool_calls"] = [
            {"id": f"call_{stem}{index}", "type": "function", "function": function}
            for index, function in enumerate(functions)
        ]
    return message


def _function(text: str) -> dict[str, str] | None:
    with suppress(ValueError, RecursionError):
        match json.loads(text):
            case {"name": str(name), "arguments": dict(given)} | {
                "name": str(name),
                "parameters": dict(given),
            }:
                call = {
                    "name": name,
                    "arguments": json.dumps(given, ensure_ascii=False, allow_nan=False),
                }
                "".join(call.values()).encode()  # Half of a surrogate pair is no text.
                return call
    return None
