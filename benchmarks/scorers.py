"""What the rewards need in order to be timed: small judges, and a server that answers at once."""

import asyncio
import socket
import threading
from pathlib import Path

import transformers
from aiohttp import web

_SMALL = {"hidden_size": 64, "intermediate_size": 256}
_SMALL |= {"num_hidden_layers": 2, "num_attention_heads": 4}
SMALL_CLIP = {"text_config": _SMALL, "vision_config": _SMALL}


def write_speaker_model(folder: Path) -> str:
    config = transformers.WavLMConfig.from_dict(_SMALL | {"conv_dim": [32] * 7})
    transformers.AutoModelForAudioXVector.from_config(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return str(folder)


def serve() -> str:
    """Returns the URL of a scorer that also transcribes. It ends with this process."""

    async def score(request: web.Request) -> web.Response:
        return web.json_response({"rewards": [1] * len((await request.json())["samples"])})

    async def transcribe(request: web.Request) -> web.Response:
        await request.read()
        return web.json_response({"text": "one half"})

    app = web.Application(client_max_size=2**30)
    app.add_routes([web.post("/", score), web.post("/v1/audio/transcriptions", transcribe)])
    listener = socket.create_server(("127.0.0.1", 0))

    def run() -> None:
        loop = asyncio.new_event_loop()
        web.run_app(app, sock=listener, loop=loop, handle_signals=False, print=None)

    threading.Thread(target=run, daemon=True).start()
    return f"http://127.0.0.1:{listener.getsockname()[1]}"
