"""Rewards by a scorer behind a URL: a group a request, as JSON."""

import asyncio
import base64
from collections.abc import Sequence
from typing import Any

from runtime.errors import EngineError
from runtime.http_client import Client, as_json
from runtime.rewards.base import Sample
from runtime.trajectory import Score
from runtime.user_calls import as_number


class HttpReward:
    def __init__(self, client: Client, timeout: float) -> None:
        self._client, self._timeout = client, timeout

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        url = self._client.url
        body = await asyncio.to_thread(_encode, samples)
        try:
            async with asyncio.timeout(self._timeout):
                reply = (await self._client.insist("", lambda: {"data": body})).json()
        except EngineError as error:
            return [Score(None, str(error))] * len(samples)
        except TimeoutError:
            return [Score(None, f"{url} did not answer in {self._timeout:g} s")] * len(samples)
        rewards = reply.get("rewards") if isinstance(reply, dict) else None
        if not isinstance(rewards, list) or len(rewards) != len(samples):
            return [Score(None, f"{url} sent no list of {len(samples)} `rewards`")] * len(samples)
        return [
            Score(None, f"{url} sent {given!r:.80}") if score.reward is None else score
            for given, score in zip(rewards, map(as_number, rewards), strict=True)
        ]


def _encode(samples: Sequence[Sample]) -> Any:
    def fields(sample: Sample) -> dict[str, Any]:
        media = {"audio": sample.audio, "image": sample.image, "video": sample.video}
        encoded = {key: base64.b64encode(file.data).decode() for key, file in media.items() if file}
        return {k: v for k, v in vars(sample).items() if v is not None} | encoded

    return as_json({"samples": list(map(fields, samples))})
