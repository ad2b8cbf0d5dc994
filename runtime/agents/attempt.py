"""One attempt of an agent at one prompt: its calls, their parents, and its limits."""

import asyncio
import dataclasses
import hashlib
import json
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from runtime.agents.capture import Admission, Coords, Served
from runtime.agents.chat import Chat, Conversation, LimitError, read_reply
from runtime.agents.openai_format import ChatMessage, ChatRequest, GymAdmission, completion
from runtime.config.agent import AgentSettings
from runtime.engines.base import Request
from runtime.errors import DataError
from runtime.storage.staging import Staging
from runtime.trajectory import Ids, Message, Stop, Trajectory


@dataclass(frozen=True)
class Call:
    """One completion, for a replica to generate and stage."""

    request: Request
    admission: Admission
    staging: Staging
    stops: tuple[str, ...]


Complete = Callable[[Call], Awaitable[tuple[Coords, Trajectory]]]
_Work = tuple[Call, asyncio.Future[tuple[Coords, Trajectory]]]


@dataclass(frozen=True)
class _Turn:
    served: Served
    tokens: Ids
    """Its prompt, and then what it sampled."""


class Attempt:
    """`clock` is the agent's deadline. It stands still while the agent waits for the model."""

    def __init__(
        self,
        request: Request,
        staging: Staging,
        settings: AgentSettings,
        chat: Chat,
        complete: Complete,
        clock: asyncio.Timeout,
    ) -> None:
        self.id = uuid.uuid4().hex
        self.messages: list[Message] = []
        self.hit_limit = self.was_cut_short = False
        self._request, self._staging, self._settings = request, staging, settings
        self._chat, self._complete, self._clock = chat, complete, clock
        self._turns: dict[str, _Turn] = {}
        self._by_history: dict[tuple[bytes, str | None], _Turn] = {}
        self._asked: Counter[bytes] = Counter()
        self._running: set[asyncio.Future[Any]] = set()
        self._unclaimed: dict[Hashable, _Work] = {}
        self._calls = self._tokens = self._waiting = 0
        self._seconds_left = settings.timeout

    def close(self) -> None:
        for work in self._running:
            work.cancel()

    @property
    def receipt(self) -> list[Served]:
        return [turn.served for turn in self._turns.values()]

    async def answer(self, asked: ChatRequest, admit: Callable[[], None]) -> dict[str, Any]:
        """Raises `DataError` for what the agent got wrong, or a limit. Otherwise it `admit`s."""
        messages = [message.plain() for message in asked.messages]
        conversation = Conversation(messages, asked.tools, asked.chat_template_kwargs)
        with self._clock_stopped(), self._noting_limits():
            parent, prompt = await asyncio.to_thread(self._prompt, conversation, asked.admission)
            call, (coords, sample) = await self._serve(asked, parent, prompt, admit)
        self._tokens += self._unseen(prompt) + len(sample)
        self.was_cut_short = sample.stop == Stop.TRUNCATED
        may_call = bool(asked.tools) and asked.tool_choice != "none" and not self.was_cut_short
        stem = f"{call.request.seeds[0]:016x}"
        text, is_reasoning = sample.output.text or "", self._chat.opens_reasoning(prompt)
        reply = read_reply(text, stem, may_call=may_call, is_reasoning=is_reasoning)
        self.messages = [*messages, ChatMessage(**reply).plain()]
        response_id = call.admission.response_id
        turn = _Turn(Served(coords, response_id), np.append(prompt, sample.actions[:, 0]))
        self._turns[coords.model_call_id] = turn
        if not self._chat.hides_text(sample):
            history, reasoning = _histories(conversation._replace(messages=self.messages))[-1]
            self._by_history |= {(history, reasoning): turn, (history, None): turn}
        sizes = len(prompt), len(sample)
        answer = completion(response_id, asked.model, reply, self.was_cut_short, *sizes)
        return answer | ({"ng_commit_coords": vars(coords)} if asked.admission else {})

    async def _serve(
        self, asked: ChatRequest, parent: _Turn | None, prompt: Ids, admit: Callable[[], None]
    ) -> tuple[Call, tuple[Coords, Trajectory]]:
        """A retry takes over the call that it gave up: starting anew would favour short ones."""
        same = prompt.tobytes(), asked.model_dump_json(exclude={"messages"})
        if not (begun := self._unclaimed.pop(same, None)):
            call = self._call(asked, parent, prompt)
            begun = call, asyncio.ensure_future(self._complete(call))
            self._running.add(begun[1])
        admit()
        try:
            return begun[0], await asyncio.shield(begun[1])
        except asyncio.CancelledError:
            self._unclaimed[same] = begun
            raise

    def _unseen(self, prompt: Ids) -> int:
        """How many of its tokens the attempt's tree does not hold yet."""
        earlier = (turn.tokens[: len(prompt)] for turn in self._turns.values())
        shared = (int((tokens == prompt[: len(tokens)]).cumprod().sum()) for tokens in earlier)
        return len(prompt) - max(shared, default=0)

    def _prompt(
        self, conversation: Conversation, gym: GymAdmission | None
    ) -> tuple[_Turn | None, Ids]:
        """Continues the latest call whose messages, and reply, these begin with."""
        if gym is None:
            known = enumerate(map(self._by_history.get, _histories(conversation)))
            parents = [(reply, turn) for reply, turn in known if turn]
        else:
            parents = list(self._named_parent(conversation.messages, gym))
        if not parents:
            return None, self._chat.opening(conversation)
        reply, parent = parents[-1]
        return parent, self._chat.continuation(conversation, reply, parent.tokens)

    def _named_parent(
        self, messages: Sequence[Message], gym: GymAdmission
    ) -> Iterator[tuple[int, _Turn]]:
        """Gym has matched the messages itself, in the form in which its agent sent them."""
        if gym.parent_call_id is None:
            return
        parent = self._turns.get(gym.parent_call_id)
        named = gym.prev_len, gym.parent_chain_hash
        if not parent or named != (len(parent.tokens), parent.served.coords.chain_hash):
            raise DataError("ng_capture names a parent that this attempt was not served")
        yield from ((at, parent) for at, said in enumerate(messages) if said["role"] == "assistant")

    def _call(self, asked: ChatRequest, parent: _Turn | None, prompt: Ids) -> Call:
        settings, request = self._settings, self._request
        if self._calls >= settings.max_turns:
            raise LimitError(f"the attempt has made its agent.max_turns={self._calls} calls")
        used = self._tokens + self._unseen(prompt)
        room = min(self._chat.context - len(prompt), settings.max_tokens - used)
        if room < 1:
            raise LimitError(
                f"the attempt has {used} of agent.max_tokens={settings.max_tokens}, and "
                f"the prompt {len(prompt)} of the model's {self._chat.context} positions"
            )
        self._calls += 1
        call_id = asked.admission.model_call_id if asked.admission else uuid.uuid4().hex
        self._turns.pop(call_id, None)  # Gym is retrying: the first reply never reached it.
        wanted = asked.max_completion_tokens or asked.max_tokens or room
        one = dataclasses.replace(
            request,
            prompt=dataclasses.replace(request.prompt, row={}, tokens=prompt),
            seeds=(self._seed(prompt),),
            max_length=min(request.max_length, wanted, room),
        )
        admission = Admission(self.id, call_id, parent.served.coords if parent else None)
        return Call(one, admission, self._staging, asked.stops)

    @contextmanager
    def _noting_limits(self) -> Iterator[None]:
        try:
            yield
        except LimitError:
            self.hit_limit = True
            raise

    def _seed(self, prompt: Ids) -> int:
        """Depends on what is asked and how often, and not on the order of parallel calls."""
        asked = hashlib.sha256(prompt.tobytes()).digest()
        self._asked[asked] += 1
        stream = repr((self._request.seeds, asked, self._asked[asked])).encode()
        return int.from_bytes(hashlib.sha256(stream).digest()[:8])

    @contextmanager
    def _clock_stopped(self) -> Iterator[None]:
        now = asyncio.get_running_loop().time
        if (deadline := self._clock.when()) is not None:
            self._seconds_left = deadline - now()
            self._set_clock(None)
        self._waiting += 1
        try:
            yield
        finally:
            self._waiting -= 1
            if not self._waiting:
                self._set_clock(now() + self._seconds_left)

    def _set_clock(self, deadline: float | None) -> None:
        with suppress(RuntimeError):  # The attempt has ended.
            self._clock.reschedule(deadline)


def _histories(conversation: Conversation) -> list[tuple[bytes, str | None]]:
    """For each message a digest of all up to it; and its reasoning, which clients may drop."""
    digest = hashlib.sha256(json.dumps(conversation[1:], sort_keys=True).encode())
    histories = []
    for message in conversation.messages:
        digest.update(json.dumps(message | {"reasoning_content": None}, sort_keys=True).encode())
        histories.append((digest.digest(), message.get("reasoning_content")))
    return histories
