"""Transcribes clips on a server, through /v1/audio/transcriptions."""

import asyncio
from typing import Any

import aiohttp

from runtime.audio import Audio
from runtime.errors import EngineError
from runtime.http_client import Client
from runtime.rewards.speech.waveform import RATE, Speech
from runtime.user_calls import Failure

_CODES = (
    "ar cs da de el en es fa fi fr hi hu id it ja ko mk ms nl pl pt ro ru sv th tl tr vi yue zh"
)
QWEN3_LANGUAGES = frozenset(_CODES.split())
_ITS_OWN_CODE = {"tl": "fil"}


class RemoteAsr:
    """A `Recogniser`. Each clip is a request of its own. Only the deadline is the group's."""

    def __init__(self, url: str, model: str | None, requests: int) -> None:
        self._client, self._model = Client(url), model
        self._room = asyncio.Semaphore(requests)

    async def __call__(self, clips: list[Speech]) -> list[str | Failure]:
        return await asyncio.gather(*map(self._transcribe, clips))

    async def _transcribe(self, clip: Speech) -> str | Failure:
        async with self._room:
            try:
                reply = await self._post(clip)
            except EngineError as error:
                return Failure(str(error))
        text = reply.get("text") if isinstance(reply, dict) else None
        return text if isinstance(text, str) else Failure(f"{self._client.url} sent no `text`")

    async def _post(self, clip: Speech) -> Any:
        wav = Audio.from_waveform(clip.waveform, RATE).data

        def content() -> dict[str, Any]:
            language = _ITS_OWN_CODE.get(clip.language, clip.language)
            form = aiohttp.FormData({"language": language, "temperature": "0"})
            if self._model:
                form.add_field("model", self._model)
            form.add_field("file", wav, filename="clip.wav", content_type="audio/wav")
            return {"data": form}

        return (await self._client.insist("/v1/audio/transcriptions", content)).json()
