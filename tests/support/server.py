"""Serves a `Stage` through SGLang-Omni's real app and coordinator, or through SGLang's routes.

It takes the arguments that the real servers' interpreters are given. POST /test sets faults.
"""

import asyncio
import io
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

# First, because it puts SGLang-Omni and the parser of uploads on the path.
from tests.support.stage import Stage

# isort: split

import soundfile
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from sglang_omni.admission import QueueFullError
from sglang_omni.client import Client
from sglang_omni.pipeline.coordinator import Coordinator
from sglang_omni.proto import CompleteMessage
from sglang_omni.proto.admin import AdminResult
from sglang_omni.serve.openai_api import create_app

KEY = os.environ.get("SGLANG_OMNI_ADMIN_KEY")


def option(name):
    return sys.argv[sys.argv.index(name) + 1]


class Scheduler:
    def __init__(self):
        self.stage, self.thread = Stage(option("--model-path")), ThreadPoolExecutor(1)
        self.name = "tts_engine" if self.stage.reference.audio else "thinker"
        self.active, self.tasks, self.seen = {}, set(), {"most": 0, "admin": [], "languages": []}

    async def in_turn(self, work, *arguments):
        return await asyncio.wrap_future(self.thread.submit(work, *arguments))

    def spend(self, fault):
        left = self.stage.faults.get(fault, 0)
        self.stage.faults[fault] = max(left - 1, 0)
        return left > 0

    async def generate(self, inputs, params):
        self.seen["most"] = max(self.seen["most"], len(self.active))
        if self.spend("full"):
            raise QueueFullError
        await asyncio.sleep(self.stage.faults.get("delay", 0))
        while self.stage.is_paused:
            await asyncio.sleep(0.01)
        if isinstance(inputs, dict):
            return self.transcribe(inputs["audio_bytes"], params)
        if self.stage.reference.audio:
            return await self.in_turn(self.stage.speak, inputs.strip(), params)
        return await self.in_turn(self.stage.write, inputs, params)

    def transcribe(self, wav, params):
        self.seen["languages"].append(params["language"])
        seconds = soundfile.info(io.BytesIO(wav)).duration
        return {"text": self.stage.faults["transcripts"][f"{seconds:.0f}"]}

    async def admin(self, action, given):
        self.seen["admin"].append(action)
        if action == "pause_generation" or given.get("abort_all_requests"):
            for task in self.active.values():
                task.cancel()
        elif action.startswith("update") and self.active:
            raise RuntimeError("active requests are present")
        if action.endswith("_generation"):
            self.stage.is_paused = action == "pause_generation"
            return {}
        if action.startswith("update") and self.spend("crash"):
            os._exit(1)
        return await self.in_turn(getattr(self.stage, action), given) or {}

    async def test(self, request: Request):
        self.stage.faults = await request.json()
        if self.stage.faults.get("restart"):
            await self.in_turn(self.stage.restart)
        seen, self.seen = self.seen, {"most": 0, "admin": [], "languages": []}
        return seen | {"groups": len(self.stage.groups), "pid": os.getpid()}


class ControlPlane(Scheduler):
    async def start(self):
        pass

    async def broadcast_abort(self, message):
        if task := self.active.get(message.request_id):
            task.cancel()

    async def submit_to_stage(self, name, _, message):
        async def work(id, request):
            try:
                if self.spend("abort"):
                    raise asyncio.CancelledError
                result, error = await self.generate(request.inputs, request.params), None
            except asyncio.CancelledError:
                await self.coordinator.abort(id)
                return
            except Exception as failure:
                result, error = None, str(failure)
            finally:
                del self.active[id]
            await self.coordinator.handle_completion(
                CompleteMessage(id, name, error is None, result, error)
            )

        task = asyncio.create_task(work(message.request_id, message.data.request))
        self.active[message.request_id] = task

    async def send_admin(self, name, _, message):
        async def work(operation):
            result = AdminResult(operation.op_id, name, operation.action, True)
            try:
                if name == self.name:
                    result.data = await self.admin(operation.action, operation.payload)
                else:
                    result.data = {"skipped": True, "unsupported": True}
            except Exception as error:
                result.success, result.error = False, repr(error)
            self.coordinator.handle_admin_result(result)

        self.tasks.add(asyncio.create_task(work(message.operation)))


async def omni():
    plane = ControlPlane()
    plane.coordinator = Coordinator(
        completion_endpoint="", abort_endpoint="", entry_stage=plane.name
    )
    plane.coordinator.control_plane = plane
    for name in ("preprocessing", plane.name):
        plane.coordinator.register_stage(name, "")
    await plane.coordinator.start()
    return create_app(Client(plane.coordinator), model_name="tiny"), plane


async def sglang():
    """The routes of 0.5.22, whose updates need a session. The real app cannot run without a GPU."""
    app, scheduler, session = FastAPI(), Scheduler(), []

    @app.post("/generate")
    async def generate(request: Request):
        body = await request.json()
        params = body["sampling_params"] | {"seed": body["sampling_params"]["sampling_seed"]}
        result = await scheduler.generate(body["input_ids"], params)
        reason = {"type": "abort" if scheduler.spend("abort") else result["finish_reason"]}
        logprobs = [[*entry, None] for entry in result["output_token_logprobs"]]
        info = {"output_token_logprobs": logprobs, "finish_reason": reason, **result["usage"]}
        return {"meta_info": info}

    @app.get("/{route}")
    async def inform(route):
        info = {"tp_size": 1, "dp_size": 1, "dtype": "auto"} if route == "server_info" else {}
        return info | {"weight_version": scheduler.stage.version}

    async def administer(route, request: Request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            return JSONResponse({"error": "Unauthorized"}, 401)
        try:
            if route == "begin_weight_update":
                assert not session, "a weight-update session is already open"
                session.append(True)
            elif route == "end_weight_update":
                session.pop()
            elif route != "flush_cache":
                assert session or route != "update_weights_from_distributed"
                data = await scheduler.admin(route, await request.json())
                return {"success": True, "ranks": [data]}
        except Exception as error:
            return JSONResponse({"success": False, "message": repr(error)}, 400)
        return {"success": True}

    app.post("/test")(scheduler.test)
    app.post("/{route}")(administer)
    return app, scheduler


async def main():
    print(f"server_args=ServerArgs(api_key='{KEY}')", flush=True)
    with tempfile.TemporaryDirectory() as os.environ["SPEAKER_SAMPLES_DIR"]:
        app, scheduler = await (omni() if "sglang_omni.cli" in sys.argv else sglang())
    app.post("/test")(scheduler.test)
    config = uvicorn.Config(app, option("--host"), int(option("--port")), log_level="critical")
    await uvicorn.Server(config).serve()


asyncio.run(main())
