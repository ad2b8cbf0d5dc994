"""Settings of generation, and of how new weights reach it."""

from pathlib import Path
from typing import Literal

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from runtime.refit.protocol import Transport
from runtime.section import Section


class EngineSettings(Section):
    kind: Literal["embedded"] = "embedded"
    """What generates the samples."""
    replicas: PositiveInt = 1
    """Copies of the engine."""
    gpus: NonNegativeInt = 0
    """GPUs that each replica has to itself. With 0 it shares a trainer rank's."""
    concurrency: PositiveInt = 128
    """Groups that a replica works on at once."""
    queue: NonNegativeInt = 256
    """Groups that may wait at a replica; further ones are turned away and sent again."""
    max_batch: PositiveInt = 256
    """Samples that the embedded engine decodes together."""
    cache_tokens: PositiveInt | None = None
    """Size of the KV cache. By default what a full batch needs, up to a quarter of memory."""

    @property
    def is_attached(self) -> bool:
        """Whether the replicas only front servers that run elsewhere, and so need no device."""
        return False


class RefitSettings(Section):
    transport: Transport | Literal["auto"] = "auto"
    """How weights travel. `auto` takes the best that works; `none` leaves a server frozen."""
    cumem: bool = False
    """NCCL_CUMEM_ENABLE of every side of an NCCL refit that Antiphon starts."""
    folder: Path | None = None
    """Where a `disk` refit writes. The servers must see it at this path. By default in `output`."""
    bucket_mb: PositiveFloat = 1024
    """Size of the buffer that carries weights. It grows to hold the largest tensor twice."""
    timeout: PositiveFloat = 120
    """Seconds that a replica has for each part of a refit."""
    start_timeout: PositiveFloat = 1800
    """Seconds that a replica has to start."""

    @property
    def cumem_mode(self) -> str:
        return str(int(self.cumem))
