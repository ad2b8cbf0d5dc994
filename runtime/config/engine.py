"""Settings of generation, and of how new weights reach it."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from runtime.refit.protocol import Transport
from runtime.section import Section

KEY_VARIABLE = "ANTIPHON_ADMIN_KEY"
PAGE = 64
"""The embedded engine hands out its KV cache in pages of this many tokens."""

SERVER_SHARE = 0.3
"""Of a GPU that it shares with the trainer, what a launched server takes by default."""


def whole_pages(tokens: int) -> int:
    return tokens + -tokens % PAGE


def cache_share(*, beside_trainer: bool) -> float:
    """The most of a device's memory that the KV cache takes by default."""
    return 1 / 8 if beside_trainer else 1 / 4


def storable_url(url: str, key_variable: str = KEY_VARIABLE) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("a server's URL looks like http://host:port")
    if parts.username or parts.password or parts.query or parts.fragment:
        raise ValueError(f"a URL is stored with the run, so a key belongs in {key_variable}")
    return url


ServerUrl = Annotated[str, AfterValidator(lambda url: storable_url(url).rstrip("/"))]
# YAML reads `0.5` in a list of arguments as a number.
_Text = Annotated[str, BeforeValidator(lambda v: str(v) if isinstance(v, int | float) else v)]


class EngineSettings(Section):
    kind: Literal["embedded", "megatron-inference", "sglang", "sglang-omni", "sglang-diffusion"] = (
        "embedded"
    )
    """What generates the samples."""
    replicas: PositiveInt = 1
    """Copies of the engine. With `urls`, one for each."""
    gpus: NonNegativeInt = 0
    """GPUs that each replica has to itself. With 0 it shares a trainer rank's."""
    concurrency: PositiveInt = 128
    """Groups that a replica works on at once."""
    queue: NonNegativeInt = 256
    """Groups that may wait at a replica; further ones are turned away and sent again."""
    max_batch: PositiveInt = 256
    """Samples that the embedded engine decodes together, or that a server is sent at a time."""
    cache_tokens: PositiveInt | None = None
    """Size of the KV cache. By default what a full batch needs, up to a share of memory."""
    urls: tuple[ServerUrl, ...] = ()
    """Running servers to attach to. Their admin key is read from ANTIPHON_ADMIN_KEY."""
    nccl_version: str | None = None
    """Of attached servers that do not report it, such as 2.28.9."""
    nccl_cumem: Annotated[Literal["0", "1"], BeforeValidator(str)] | None = None
    """Their NCCL_CUMEM_ENABLE."""
    restart_timeout: PositiveFloat = 600
    """Seconds that an attached server has to come back after it went away."""
    python: Path | None = None
    """The interpreter of the environment from which each replica launches its server."""
    args: tuple[_Text, ...] = ()
    """More arguments for a launched server."""
    env: dict[str, _Text] = {}  # noqa: RUF012 (pydantic copies it)
    """More environment variables for it. They are stored with the run, so put no secret here."""

    @model_validator(mode="before")
    @classmethod
    def _one_replica_for_each_url(cls, given: Any) -> Any:
        urls = given.get("urls") if isinstance(given, dict) else None
        return {"replicas": len(urls)} | given if urls and isinstance(urls, list | tuple) else given

    @model_validator(mode="after")
    def _server_is_attached_or_launched(self) -> Self:
        if self.kind in ("embedded", "megatron-inference"):
            if self.urls or self.python or self.args or self.env:
                raise ValueError(
                    f"urls, python, args and env are for servers, not kind={self.kind}"
                )
        elif bool(self.urls) == bool(self.python):
            raise ValueError(
                f"kind={self.kind} needs either `urls` of running servers, or the `python` of an "
                "environment to launch them from"
            )
        if self.urls and (self.gpus or self.args or self.env):
            raise ValueError("gpus, args and env are for launched servers; remove them or `urls`")
        if self.urls and not self.replicas == len(self.urls) == len(set(self.urls)):
            raise ValueError(f"replicas={self.replicas} needs as many distinct urls")
        if (self.nccl_version is None) != (self.nccl_cumem is None):
            raise ValueError("declare both nccl_version and nccl_cumem, or neither")
        return self

    @property
    def is_attached(self) -> bool:
        """Whether the replicas only front servers that run elsewhere, and so need no device."""
        return bool(self.urls)


class RefitSettings(Section):
    transport: Transport | Literal["auto"] = "auto"
    """How weights travel. `auto` takes the best that works; `none` leaves a server frozen."""
    cumem: bool = False
    """NCCL_CUMEM_ENABLE of every side of an NCCL refit that Antiphon starts."""
    folder: Path | None = None
    """Where a `disk` refit writes. The servers must see it at this path. By default in `output`."""
    bucket_mb: PositiveFloat = 1024
    """Size of the buffer that carries weights. It grows to hold the largest tensor twice."""
    verify_every: PositiveInt = 1
    """Refits between checks of a server's tensors. The first is always checked."""
    timeout: PositiveFloat = 120
    """Seconds that a replica has for each part of a refit."""
    drain_timeout: PositiveFloat = 1800
    """Seconds that a server has to finish its running groups before a refit."""
    start_timeout: PositiveFloat = 1800
    """Seconds that a replica has to start."""

    @property
    def cumem_mode(self) -> str:
        return str(int(self.cumem))
