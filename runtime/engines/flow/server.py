"""An sglang-diffusion server, behind the `Engine` interface.

The replica holds a verified copy of the adapter, and hands it to the server whole. One thread makes
one call at a time. So a refit never overlaps a sample, which matters because the server knows of no
versions. Only one reply, of up to gigabytes, is ever in memory, and it is parsed off the event
loop. Nothing polls the server's health while it works, since a busy one does not answer.
"""

import asyncio
import base64
import dataclasses
import pickle
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError

from runtime.engines.base import EngineSpec, Request
from runtime.engines.flow.queue import GroupQueue, Paced
from runtime.engines.flow.replies import evaluation_of, trajectory_of, unpack
from runtime.engines.flow.sampling import draw_window
from runtime.engines.server.presence import Presence
from runtime.engines.threaded import ThreadedEngine
from runtime.errors import EngineError, RefitError, ReplicaLostError, TrajectoryError
from runtime.families.flow import loading
from runtime.families.flow.denoiser import FlowSpec
from runtime.http_client import Client, NoAnswerError, Reply, UnreachableError
from runtime.refit.protocol import Descriptor
from runtime.trajectory import Floats, Trajectory, Version

_ATTEMPTS = 3
_APPLIED = re.compile(r"Updated (\d+) LoRA layers .* \(skipped (\d+) unknown layers\)")


class DiffusionServerEngine(ThreadedEngine):
    def __init__(self, flow: FlowSpec, spec: EngineSpec) -> None:
        self._server = server = _Server(flow, spec)
        super().__init__(_Queue(server), server.adapter, server.device, flow.dtype, spec)

    async def describe(self) -> Descriptor:
        """It waits for the server here, where a start has `refit.start_timeout`."""
        await self._in_turn(self._server.wait_until_up)
        return dataclasses.replace(await super().describe(), drains=True)

    async def close(self) -> None:
        if self._server.process:
            self._server.process.stop()
        await super().close()


class _Queue(GroupQueue):
    def __init__(self, server: "_Server") -> None:
        super().__init__(server.sample)
        self._server = server

    def use(self, version: Version) -> None:
        try:
            self._server.send_adapter()
        except UnreachableError as error:
            raise ReplicaLostError(str(error)) from None
        except EngineError as error:
            raise RefitError(str(error)) from None
        super().use(version)


class _Server:
    def __init__(self, flow: FlowSpec, spec: EngineSpec) -> None:
        self._family, self._flow, self._lora, self._spec = flow.family, flow.flow, flow.lora, spec
        settings = spec.settings
        # By its name, since the server may load parts of a hub model that we do not download.
        self._presence = Presence(spec, Path(spec.model.path))
        self.process = self._presence.process
        # Only a server that we launched on one GPU is known to be able to map this one's memory.
        self.device = flow.device if self.process and settings.gpus < 2 else torch.device("cpu")
        factors = loading.empty_adapter(flow.family.folder, flow.family.adapted, flow.lora)
        self.adapter = {
            name: torch.zeros(factor.shape, dtype=flow.dtype, device=self.device)
            for name, factor in factors.items()
        }
        self._lent: list[Mapping[str, torch.Tensor]] = []
        self._has_adapter = False

    @property
    def _client(self) -> Client:
        return self._presence.client

    def send_adapter(self) -> None:
        """In one request: each replaces the whole adapter, and switches other layers off."""
        self._has_adapter = False
        tensors = self._family.served_adapter(loading.scaled(self.adapter, self._lora))
        if self.device.type == "cuda":
            # The server goes on reading these copies, until it has taken others.
            self._lent.append(tensors)
            pickled = bytes(ForkingPickler.dumps([*tensors.items()]))
        else:
            pickled = pickle.dumps([*tensors.items()])
        body = {
            "serialized_named_tensors": [base64.b64encode(pickled).decode()],
            "target_modules": ["transformer"],
            "weight_update_mode": "lora_merge",
        }
        said = self._administer("POST", "/update_weights_from_tensor", json=body)
        counts = _APPLIED.search(message := str(said.get("message")))
        if not counts or counts.groups() != (str(len(tensors) // 2), "0"):
            raise RefitError(
                f"{self._client.url} was sent {len(tensors) // 2} LoRA layers, and says: {message}"
            )
        del self._lent[:-1]
        self._has_adapter = True

    def sample(self, request: Request, version: Callable[[], Version]) -> Paced[list[Trajectory]]:
        window, samples = draw_window(self._flow, request.seeds), list[Trajectory]()
        for seed in request.seeds:
            yield
            sample = self._sample(request, window, seed % 2**31, version())
            samples.append(_sharing_with(samples[0], sample) if samples else sample)
        return samples

    def _sample(self, request: Request, window: range, seed: int, version: Version) -> Trajectory:
        try:
            if not self._has_adapter:
                self.wait_until_up()
                self.send_adapter()
            reply = self._generate(self._body(request, window, seed))
            if not self.process:
                self._require_adapter()
        except UnreachableError as error:
            self._has_adapter = False  # If it comes back, it does so with the base model.
            raise ReplicaLostError(str(error)) from None
        try:
            sample = unpack(reply.content())
            if request.is_evaluation:
                return evaluation_of(sample, self._family, version)
            return trajectory_of(sample, self._family, self._flow, window, seed, version)
        except (KeyError, IndexError, TypeError, ValueError, SafetensorError) as error:
            reason = error if isinstance(error, TrajectoryError) else repr(error)
            raise TrajectoryError(f"bad reply from {self._client.url}: {reason}") from None

    def _generate(self, body: dict[str, Any]) -> Reply:
        for _ in range(_ATTEMPTS):
            reply = self._ask("POST", "/rollout/generate", self._spec.sample_seconds, json=body)
            if reply.status < 500:
                break
        return reply

    def _require_adapter(self) -> None:
        """Someone else may have restarted it between two requests, neither of which then fails."""
        if "transformer" not in self._administer("GET", "/v1/list_loras").get("active", ()):
            raise UnreachableError(f"{self._client.url} has restarted, and lost its adapter")

    def _administer(self, method: str, path: str, **content: Any) -> Any:
        try:
            return self._ask(method, path, self._presence.admin_seconds, **content).json()
        except NoAnswerError as error:
            if not self.process:
                raise
            self.process.stop()
            raise UnreachableError(f"{error}, so it was stopped") from None

    def _ask(self, method: str, path: str, seconds: float, **content: Any) -> Reply:
        """When its worker has died, its HTTP port stays open and answers with errors."""
        reply = asyncio.run(self._client.send(method, path, seconds, **content))
        if reply.status >= 500 and self._has_failed():
            words = f": {self.process.stop()}" if self.process else ""
            raise UnreachableError(f"{self._client.url} is no longer healthy{words}")
        return reply

    def _has_failed(self) -> bool:
        return not asyncio.run(self._is_healthy(self._spec.refit.timeout))

    async def _is_healthy(self, seconds: float) -> bool:
        with suppress(EngineError):
            return (await self._client.send("GET", "/health", seconds)).status == 200
        return False

    def _body(self, request: Request, window: range, seed: int) -> dict[str, Any]:
        flow = self._flow
        return {
            "prompt": request.prompt.row["prompt"],
            "seed": seed,
            "num_inference_steps": flow.eval_steps if request.is_evaluation else flow.steps,
            "rollout": not request.is_evaluation,
            "rollout_sde_type": flow.transition,
            "rollout_noise_level": flow.noise,
            "rollout_sde_step_indices": list(window),
            "rollout_return_step_indices": [*window, window.stop],
            "rollout_return_dit_trajectory": True,
            "rollout_return_denoising_env": True,
            "rollout_debug_mode": False,
            "suppress_logs": True,
            **self._family.served_request(flow),
        }

    def wait_until_up(self) -> None:
        """One that is ours and has died is started again."""
        if self.process and self._presence.has_answered and self._has_failed():
            self._has_adapter = False
            self._presence.relaunch()
        asyncio.run(self._presence.wait(self._is_healthy))


def _sharing_with(first: Trajectory, sample: Trajectory) -> Trajectory:
    """Each reply repeats the prompt's encoding, which need be sent on and stored only once."""

    def shared(key: str, array: Floats) -> Floats:
        return first.context[key] if np.array_equal(first.context[key], array) else array

    return dataclasses.replace(sample, context={k: shared(k, a) for k, a in sample.context.items()})
