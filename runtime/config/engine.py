"""Settings of generation, and of how new weights reach it."""

from typing import Literal

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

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
    bucket_mb: PositiveFloat = 1024
    """Size of the buffer that carries weights. It grows to hold the largest tensor."""
    timeout: PositiveFloat = 120
    """Seconds that a replica has for each part of a refit."""
    start_timeout: PositiveFloat = 1800
    """Seconds that a replica has to start."""
