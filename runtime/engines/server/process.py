"""A server that its replica starts, watches, restarts and stops."""

import asyncio
import os
import secrets
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from runtime.config.engine import KEY_VARIABLE, SERVER_SHARE
from runtime.devices import compute_dtype
from runtime.engines.base import EngineSpec
from runtime.errors import EngineError
from runtime.http_client import Client
from runtime.processes import Child
from runtime.refit.transports import dtype_name

# SGLang takes its key only as an argument, and anyone can read a command line. Its API key, unlike
# its admin key, also guards /server_info, which shows both.
_SGLANG = (
    "import os, runpy, sys; sys.argv += ['--api-key', os.environ.pop('SGLANG_OMNI_ADMIN_KEY')]; "
    "runpy.run_module('sglang.launch_server', run_name='__main__', alter_sys=True)"
)
_NOT_INHERITED = ("PYTHONPATH", "PYTHONHOME", "RAY_AUTH_TOKEN", KEY_VARIABLE)
_PORTS = range(20_000, 22_000, 4)
_CHECK_SECONDS = 20
_MOST_FAILED_CHECKS = 3


class ServerProcess:
    def __init__(self, spec: EngineSpec, model: Path) -> None:
        self._spec, self._model = spec, model
        self._python = str(spec.settings.python)
        self._watching: asyncio.Task[None] | None = None
        self.start()
        needs_nccl = spec.device == "cuda" and not spec.flow
        self.nccl_version = self._ask_nccl_version() if needs_nccl else None

    @property
    def is_alive(self) -> bool:
        return self._child.is_alive

    def start(self) -> None:
        port, key = _spare_ports(), secrets.token_hex(32)
        self.client = Client(f"http://127.0.0.1:{port}", key)
        environment = self._environment() | {"SGLANG_OMNI_ADMIN_KEY": key}
        if self._spec.settings.kind == "sglang-diffusion":
            environment["SGLANG_ADMIN_API_KEY"] = key
        try:
            self._child = Child(self._command(port), environment, secret=key)
        except OSError as error:
            raise EngineError(
                f"cannot run engine.python={self._python}: {error.strerror}"
            ) from None

    def watch(self) -> None:
        """Kills a server that stops answering. Its requests then fail, which leads to a restart."""

        async def check_health() -> None:
            failures = 0
            while failures < _MOST_FAILED_CHECKS:
                await asyncio.sleep(_CHECK_SECONDS)
                try:
                    reply = await self.client.send("GET", "/health", _CHECK_SECONDS)
                    failures = 0 if reply.status == 200 else failures + 1
                except EngineError:
                    failures += 1
            self._child.kill()

        self._watching = self._watching or asyncio.create_task(check_health())

    def stop(self) -> str:
        """Returns the end of its output."""
        if self._watching:
            self._watching.cancel()
        self._watching = None
        return self._child.last_words()

    def _command(self, port: int) -> list[str]:
        spec, settings = self._spec, self._spec.settings
        options = ["--model-path", str(self._model)]
        if spec.device == "cuda" and spec.shares_gpu and not spec.flow:
            options += ["--mem-fraction-static", str(SERVER_SHARE)]
        if settings.kind == "sglang":
            program = ["-c", _SGLANG]
            options += ["--tp-size", str(max(settings.gpus, 1))]
            options += ["--dtype", dtype_name(compute_dtype(spec.model, spec.device))]
            options += ["--load-format", "dummy"] if spec.model.random_weights else []
        elif settings.kind == "sglang-diffusion":
            program = ["-m", "sglang.multimodal_gen.runtime.launch_server"]
            # Merged into bfloat16 weights, a small adapter would be rounded away.
            options += ["--lora-merge-mode", "dynamic", "--num-gpus", str(max(settings.gpus, 1))]
            options += ["--scheduler-port", str(port + 2), "--master-port", str(port + 3)]
            options += ["--strict-ports", "true"]
        else:
            program = ["-m", "sglang_omni.cli", "serve"]
        address = ["--host", "127.0.0.1", "--port", str(port)]
        return [self._python, *program, *options, *settings.args, *address]

    def _environment(self) -> dict[str, str]:
        inherited = {
            name: value for name, value in os.environ.items() if name not in _NOT_INHERITED
        }
        return {
            **inherited,
            # The server compiles kernels with its environment's own tools.
            "PATH": os.pathsep.join([os.path.dirname(self._python), os.environ.get("PATH", "")]),
            "PYTHONUNBUFFERED": "1",
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_OMNI_STRICT_PORT": "1",
            # A health check that generates would fail while the server is paused.
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
            **self._spec.settings.env,
            "NCCL_CUMEM_ENABLE": self._spec.refit.cumem_mode,
        }

    def _ask_nccl_version(self) -> str:
        command = [self._python, "-c", "import torch; print(*torch.cuda.nccl.version(), sep='.')"]
        try:
            seconds = self._spec.refit.start_timeout
            said = subprocess.check_output(command, env=self._environment(), timeout=seconds)
        except subprocess.SubprocessError:
            self.stop()
            raise EngineError(f"engine.python={self._python} has no torch with NCCL") from None
        return said.decode().split()[-1]


def _spare_ports() -> int:
    """The first of four, since sglang-diffusion takes that many. SGLang adds 10,000 for another.

    They are below the range that outgoing connections take from, as a server binds them much later.
    """
    while True:
        with suppress(OSError):
            first = secrets.choice(_PORTS)
            for port in range(first, first + _PORTS.step):
                socket.create_server(("127.0.0.1", port)).close()
            return first
