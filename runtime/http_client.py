"""HTTP calls to a model server, with deadlines and errors that say what went wrong."""

import asyncio
import json
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import aiohttp

from runtime.config.engine import KEY_VARIABLE
from runtime.errors import EngineError

_CONNECT_SECONDS = 10
_LONGEST_BACKOFF = 2.0
_RETRY_SECONDS = (0.5, 2)


class UnreachableError(EngineError):
    """The connection failed, so the server may have died."""


class NoAnswerError(EngineError):
    """The server took the request and missed its deadline. It may still be working on it."""


@dataclass(frozen=True)
class Reply:
    what: str
    status: int
    text: str = field(repr=False)
    binary: bytes = field(default=b"", repr=False)
    """The body of a msgpack reply, which has no `text`."""
    key_variable: str = KEY_VARIABLE

    def content(self) -> bytes:
        """Raises `EngineError` unless the call succeeded."""
        if self.status != 200:
            self.json()
        return self.binary

    def json(self) -> Any:
        """Raises `EngineError` unless the call succeeded."""
        if self.status in (401, 403):
            raise EngineError(
                f"{self.what} refused the key (HTTP {self.status}). Set {self.key_variable} to the "
                "server's key."
            )
        try:
            content = json.loads(self.text)
        except ValueError:
            content = None
        if self.status != 200 or content is None:
            reason = " ".join(_reason(content or self.text).split())[:400]
            raise EngineError(f"{self.what} failed (HTTP {self.status}): {reason}")
        return content


@dataclass(frozen=True)
class Client:
    url: str
    key: str | None = field(default=None, repr=False)
    key_variable: str = KEY_VARIABLE
    """Where the key came from."""

    async def send(self, method: str, path: str, seconds: float | None, **content: Any) -> Reply:
        """Sends once, on a new connection: a kept one could be closing as the request leaves.

        `seconds` is None only where the caller keeps the deadline.
        """
        what = f"{path} of {self.url}" if path else self.url
        try:
            async with aiohttp.request(
                method,
                self.url + path,
                headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
                timeout=aiohttp.ClientTimeout(total=seconds, sock_connect=_CONNECT_SECONDS),
                allow_redirects=False,
                **content,
            ) as response:
                if response.content_type == "application/msgpack":
                    return Reply(what, response.status, "", await response.read())
                text = await response.text(errors="replace")
        except aiohttp.ClientError as error:
            raise UnreachableError(f"cannot reach {what}: {error}") from None
        except TimeoutError:
            raise NoAnswerError(f"{what} did not answer in {seconds:g} s") from None
        if self.key and response.status != 200:
            text = text.replace(self.key, "***")
        return Reply(what, response.status, text, key_variable=self.key_variable)

    async def submit(self, path: str, content: Callable[[], dict[str, Any]]) -> Reply:
        """Posts work that changes nothing, waiting out a full queue until the caller's deadline."""
        backoff = 0.05
        while (reply := await self.send("POST", path, None, **content())).status == 503:
            await asyncio.sleep(backoff * random.uniform(0.5, 1))
            backoff = min(2 * backoff, _LONGEST_BACKOFF)
        return reply

    async def insist(self, path: str, content: Callable[[], dict[str, Any]]) -> Reply:
        """Submits, and tries again when the connection fails."""
        for seconds in _RETRY_SECONDS:
            with suppress(UnreachableError):
                return await self.submit(path, content)
            await asyncio.sleep(seconds)
        return await self.submit(path, content)


def as_json(body: object) -> aiohttp.Payload:
    """For a request's `data`. A Parquet row may hold dates and decimals, which become text."""
    return aiohttp.JsonPayload(body, dumps=partial(json.dumps, default=str))


def _reason(content: Any) -> str:
    """Finds the message in the servers' several shapes of error."""
    for key in ("detail", "error", "results", "message") if isinstance(content, dict) else ():
        if found := content.get(key):
            return _reason(found[0] if key == "results" else found)
    return str(content)
