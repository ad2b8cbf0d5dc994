"""An OpenAI-compatible server for agents, which also runs their attempts."""

import asyncio
import json
import os
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from pydantic import ValidationError

from runtime.agents.attempt import Attempt, Complete
from runtime.agents.capture import Served
from runtime.agents.chat import LIMIT, Chat, LimitError
from runtime.agents.openai_format import ChatRequest, events
from runtime.agents.players import Task, player_of
from runtime.config.agent import AgentSettings
from runtime.engines.base import Request
from runtime.errors import DataError, SettingsError
from runtime.storage.staging import Staging
from runtime.trajectory import Output, Score, Stop
from runtime.user_calls import Failure, as_number

_KEEP_ALIVE_SECONDS = 2


@dataclass(frozen=True)
class Outcome:
    receipt: list[Served]
    stop: Stop
    output: Output
    score: Score | None
    """The agent's own, if it gave a reward or failed."""


@dataclass(frozen=True)
class _Open:
    attempt: Attempt
    key: str
    broken: asyncio.Future[object]
    """Holds an engine's error, which ends the attempt and is never the agent's to handle."""
    handlers: set[asyncio.Task[Any]] = field(default_factory=set)


class Gateway:
    def __init__(self, settings: AgentSettings, chat: Chat) -> None:
        self._settings, self._chat, self._play = settings, chat, player_of(settings)
        self._open: dict[str, _Open] = {}

    async def start(self) -> None:
        settings = self._settings
        app = web.Application(client_max_size=int(settings.max_body_mb * 2**20))
        app.middlewares.append(_errors_as_json)
        app.router.add_post("/attempts/{id}/v1/chat/completions", self._complete)
        app.router.add_get("/attempts/{id}/v1/models", self._models)
        if settings.url:
            app.router.add_post("/v1/chat/completions", self._complete_for_gym)
        self._server = web.AppRunner(app, access_log=None, handler_cancellation=True)
        await self._server.setup()
        try:
            await web.TCPSite(self._server, settings.host, settings.port, backlog=4096).start()
        except OSError as error:
            raise SettingsError(
                f"cannot listen on agent.host={settings.host} and agent.port={settings.port}: "
                f"{error.strerror}"
            ) from None
        host, port = self._server.addresses[0][:2]
        self._url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        bypass_proxies(host)

    async def close(self) -> None:
        await self._server.cleanup()

    async def run(self, request: Request, staging: Staging, complete: Complete) -> Outcome:
        """Runs one attempt. `complete` gets each of its calls generated and staged."""
        settings = self._settings
        clock = asyncio.timeout(settings.timeout)
        attempt = Attempt(request, staging, settings, self._chat, complete, clock)
        opened = self._open[attempt.id] = _Open(attempt, secrets.token_hex(16), asyncio.Future())
        base_url = f"{self._url}/attempts/{attempt.id}/v1"
        task = Task.of(request.prompt.row, base_url, opened.key, request.seeds[0])
        playing = asyncio.ensure_future(self._play(task, attempt.id))
        try:
            async with clock:
                await asyncio.wait([playing, opened.broken], return_when=asyncio.FIRST_COMPLETED)
            result = opened.broken.result() if opened.broken.done() else playing.result()
        except TimeoutError:
            result = Failure(f"it did not return in agent.timeout={settings.timeout:g} s")
        finally:
            del self._open[attempt.id]
            for work in (playing, *opened.handlers):
                work.cancel()
            attempt.close()
        return self._outcome(attempt, result)

    def _outcome(self, attempt: Attempt, result: object) -> Outcome:
        settings, score = self._settings, None
        if isinstance(result, Failure):
            is_its_fault = settings.on_error == "lowest" or LIMIT in result.causes
            score = Score(None, result.reason)
            if is_its_fault and attempt.receipt:
                details = {"agent/forfeit": result.reason}
                score = Score(settings.lowest_reward, details=details, is_forfeit=True)
        elif not attempt.receipt:
            score = Score(None, "no call of its reached the model")
        elif not isinstance(result, str | None):
            score = as_number(result)
        last_said = attempt.messages[-1]["content"] if attempt.messages else ""
        text = result if isinstance(result, str) else last_said
        is_truncated = (attempt.was_cut_short and text.strip() == last_said.strip()) or (
            attempt.hit_limit and not isinstance(result, str)
        )
        stop = Stop.TRUNCATED if is_truncated else Stop.FINISHED
        return Outcome(attempt.receipt, stop, Output(text, messages=attempt.messages), score)

    async def _models(self, request: web.Request) -> web.Response:
        self._authorised(request)
        model = {"id": Task.model, "object": "model", "created": 0, "owned_by": "antiphon"}
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        self._authorised(request)
        asked = ChatRequest.model_validate_json(await request.read())
        return await _answer(request, self._authorised(request), asked)

    async def _complete_for_gym(self, request: web.Request) -> web.StreamResponse:
        """Gym has one URL and key for all. The attempt's id, which none can guess, is the key."""
        asked = ChatRequest.model_validate_json(await request.read())
        if not asked.admission:
            raise DataError("the request has no ng_capture; turn on Gym's external staging")
        if not (opened := self._open.get(asked.admission.rollout_id)):
            raise web.HTTPUnauthorized(text="ng_capture names no running attempt")
        return await _answer(request, opened, asked)

    def _authorised(self, request: web.Request) -> _Open:
        opened = self._open.get(request.match_info["id"])
        given = request.headers.get("Authorization", "").encode(errors="replace")
        if not opened or not secrets.compare_digest(given, f"Bearer {opened.key}".encode()):
            raise web.HTTPUnauthorized(text="the key is wrong, or its attempt has ended")
        return opened


def bypass_proxies(host: str) -> None:
    """An agent's client would send its key and its prompts to the machine's HTTP_PROXY."""
    given = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if not {"*", host} & {*given.split(",")}:
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{given},{host}".lstrip(",")


async def _answer(request: web.Request, opened: _Open, asked: ChatRequest) -> web.StreamResponse:
    """Blank lines lead a slow reply: a client that timed out would drop the long ones."""
    handler, admitted = asyncio.current_task(), asyncio.Event()
    assert handler
    response = web.StreamResponse()
    response.content_type = "text/event-stream" if asked.stream else "application/json"

    async def send(text: str) -> None:
        await response.prepare(request)
        await response.write(text.encode())

    opened.handlers.add(handler)
    answering = asyncio.ensure_future(opened.attempt.answer(asked, admitted.set))
    try:
        while (await asyncio.wait([answering], timeout=_KEEP_ALIVE_SECONDS))[1]:
            if admitted.is_set():
                await send("\n")
    finally:
        answering.cancel()
        opened.handlers.discard(handler)
    if (error := answering.exception()) is None:
        reply = answering.result()
        await send("".join(events(reply, asked)) if asked.stream else json.dumps(reply))
    elif not admitted.is_set() and isinstance(error, DataError):
        raise error
    else:
        if not opened.broken.done():
            opened.broken.set_exception(error)
        if not response.prepared:
            raise web.HTTPFailedDependency(text="the engine failed")
    return response


@web.middleware
async def _errors_as_json(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    code = None
    try:
        return await handler(request)
    except web.HTTPNotFound:
        status, message = 404, "the gateway serves only /chat/completions and /models"
    except web.HTTPException as error:
        status, message = error.status, error.text or error.reason
    except ValidationError as error:
        first = error.errors()[0]
        status, message = 400, f"{'.'.join(map(str, first['loc'])) or 'body'}: {first['msg']}"
    except DataError as error:
        status, message = 400, str(error)
        code = "context_length_exceeded" if isinstance(error, LimitError) else None
    problem = {"message": message, "type": "invalid_request_error", "code": code}
    return web.json_response({"error": problem}, status=status)
