"""The HTTP interfaces of SGLang and SGLang-Omni: what they share, and where they differ."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from runtime.engines.base import Request
from runtime.errors import EngineError
from runtime.families.base import Family
from runtime.http_client import Client, NoAnswerError, Reply, UnreachableError
from runtime.refit.protocol import GROUP_NAME, Bucket, Link

_HEALTH_SECONDS = 3
_ATTEMPTS = 3
_NEUTRAL = {"top_p": 1.0, "top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Facts:
    ranks: int
    dtype: str | None = None
    descriptor: dict[str, Any] | None = None
    """How it takes part in a collective. No released server says."""


class Api(ABC):
    """No admin call is ever sent twice: one that timed out may still be running."""

    def __init__(self, client: Client, family: Family, seconds: float) -> None:
        self.client, self._family, self._seconds = client, family, seconds

    @abstractmethod
    async def facts(self) -> Facts:
        """Goes through the scheduler, so it gets no answer from a server that is blocked."""

    @abstractmethod
    async def label(self) -> str:
        """The server's `weight_version`."""

    @abstractmethod
    async def digests(self) -> list[dict[str, str]]:
        """For each of the server's ranks, a hash of each of its tensors."""

    @abstractmethod
    def _generation(self, request: Request, seed: int, stop_ids: list[int]) -> dict[str, Any]: ...

    async def is_up(self) -> bool:
        try:
            return (await self.client.send("GET", "/health", _HEALTH_SECONDS)).status != 503
        except UnreachableError:
            return False
        except NoAnswerError:  # SGLang generates a token for it, which a paused server never does.
            return True

    async def sample(self, request: Request, seed: int, stop_ids: list[int]) -> Any:
        """Samples again if the request was aborted, as by someone else's pause."""
        body = self._generation(request, seed % 2**31, stop_ids)
        body["sampling_params"] |= _NEUTRAL | {
            "temperature": request.temperature,
            "max_new_tokens": request.max_length,
        }
        for _ in range(_ATTEMPTS):
            reply = await self.client.submit("/generate", lambda: {"json": body})
            if reply.status != 500:
                content = reply.json()
                if content["meta_info"]["finish_reason"]["type"] != "abort":
                    return content
        reply.json()
        raise EngineError(f"{reply.what} aborted a sample {_ATTEMPTS} times")

    async def pause(self) -> None:
        # `retract` would rebuild Higgs' rows as text tokens.
        await self._admin("/pause_generation", mode="abort")

    async def proceed(self) -> None:
        await self._admin("/continue_generation", torch_empty_cache=False)

    async def join(self, link: Link) -> None:
        await self.leave()
        await self._admin(
            "/init_weights_update_group",
            master_address=link.address.host,
            master_port=link.address.port,
            rank_offset=1,
            world_size=link.address.ranks,
            group_name=GROUP_NAME,
            backend=link.transport,
        )

    async def leave(self) -> None:
        """A server that has no group refuses, which is as good."""
        await self._post("/destroy_weights_update_group", group_name=GROUP_NAME)

    async def receive(self, bucket: Bucket, label: str) -> None:
        await self._admin(
            "/update_weights_from_distributed",
            names=[entry.name for entry in bucket.entries],
            dtypes=[entry.dtype for entry in bucket.entries],
            shapes=[entry.shape for entry in bucket.entries],
            group_name=GROUP_NAME,
            weight_version=label,
            abort_all_requests=True,
        )

    async def read(self, folder: str, label: str) -> None:
        try:
            await self._admin(
                "/update_weights_from_disk",
                model_path=folder,
                # A server that was started with dummy weights would otherwise read nothing.
                load_format="safetensors",
                weight_version=label,
                abort_all_requests=True,
            )
        except (UnreachableError, NoAnswerError):
            raise
        except EngineError as error:
            raise EngineError(f"{error}. Does it see {folder}? If not, set refit.folder.") from None

    async def _post(self, path: str, **body: Any) -> Reply:
        return await self.client.send("POST", path, self._seconds, json=body)

    async def _admin(self, path: str, **body: Any) -> Any:
        return (await self._post(path, **body)).json()


class Sglang(Api):
    async def facts(self) -> Facts:
        info = (await self.client.send("GET", "/server_info", self._seconds)).json()
        if info.get("pp_size", 1) > 1 or (info["dp_size"] > 1 and not info["enable_dp_attention"]):
            raise EngineError(
                f"{self.client.url} is pipeline or data parallel, which SGLang cannot refit. "
                "Start one server for each replica."
            )
        dtype = info["dtype"] if info["dtype"] in ("bfloat16", "float16", "float32") else None
        return Facts(info["tp_size"], dtype)

    async def label(self) -> str:
        info = (await self.client.send("GET", "/model_info", self._seconds)).json()
        return str(info["weight_version"])

    async def digests(self) -> list[dict[str, str]]:
        reply = await self._admin("/weights_checker", action="checksum")
        return [rank["checksums"] for rank in reply["ranks"]]

    async def pause(self) -> None:
        await super().pause()
        # An update crashes a scheduler that still has a batch. A flush succeeds only without one.
        if (reply := await self._post(f"/flush_cache?timeout={self._seconds / 2}")).status != 200:
            reply.json()

    async def receive(self, bucket: Bucket, label: str) -> None:
        """Servers from 0.5.22 on want a session around it, and a killed driver leaves one open."""
        if (opening := await self._post("/begin_weight_update")).status == 400:
            await self._admin("/end_weight_update")
            await self._admin("/begin_weight_update")
        await super().receive(bucket, label)
        if opening.status != 404:
            await self._admin("/end_weight_update")

    def _generation(self, request: Request, seed: int, stop_ids: list[int]) -> dict[str, Any]:
        return {
            "input_ids": request.prompt.tokens.tolist(),
            "return_logprob": True,
            "sampling_params": {
                "sampling_seed": seed,
                "stop_token_ids": stop_ids,
                "ignore_eos": request.ignore_stop,
            },
        }


class SglangOmni(Api):
    @property
    def _stage(self) -> str:
        """Every admin call names it, or a talker would join the group with a colliding rank."""
        return "tts_engine" if self._family.makes == "audio" else "thinker"

    async def facts(self) -> Facts:
        stages = (await self.client.send("GET", "/health", self._seconds)).json()["stages"]
        if self._stage not in stages:
            raise EngineError(
                f"{self.client.url} has no stage {self._stage}, only {', '.join(stages)}. It "
                "serves another kind of model than model.path."
            )
        info = await self._ask_stage("/model_info")
        return Facts(info["tp_size"], descriptor=info.get("distributed_weight_update"))

    async def label(self) -> str:
        return str((await self._ask_stage("/model_info"))["weight_version"])

    async def digests(self) -> list[dict[str, str]]:
        data = await self._ask_stage("/weights_checker", action="checksum")
        return [rank["data"]["checksums"] for rank in data.get("rank_results", [{"data": data}])]

    def _generation(self, request: Request, seed: int, stop_ids: list[int]) -> dict[str, Any]:
        if request.ignore_stop:
            raise EngineError("SGLang-Omni cannot sample with rollout.ignore_stop")
        if self._family.makes == "audio":
            return {
                "prompt": self._family.prompt_text(request.prompt.row),
                "output_modalities": ["audio"],
                "return_omni_rollout": True,
                "sampling_params": {"seed": seed},
            }
        return {
            "input_ids": request.prompt.tokens.tolist(),
            "output_modalities": ["text"],
            "sampling_params": {"seed": seed, "stop_token_ids": stop_ids},
        }

    async def _post(self, path: str, **body: Any) -> Reply:
        # Its own timeout is a bare 500, so ours must come first.
        return await super()._post(path, **body, stages=[self._stage], timeout_s=self._seconds + 1)

    async def _ask_stage(self, path: str, **body: Any) -> Any:
        return (await self._admin(path, **body))["results"][0]["data"]


APIS: dict[str, type[Api]] = {"sglang": Sglang, "sglang-omni": SglangOmni}
