"""What the Policy deployment asks of an engine."""

import os
from dataclasses import dataclass, field, replace
from typing import Protocol

from runtime.config.engine import KEY_VARIABLE, EngineSettings, RefitSettings
from runtime.config.flow import FlowSettings
from runtime.config.run import ModelSettings
from runtime.config.train import LoraSettings
from runtime.refit.protocol import Bucket, Descriptor, Link
from runtime.trajectory import Prompt, Trajectory, Version


@dataclass(frozen=True)
class Request:
    """One group: a sample of `prompt` for each seed."""

    prompt: Prompt
    seeds: tuple[int, ...]
    max_length: int
    temperature: float
    ignore_stop: bool = False
    is_evaluation: bool = False

    def one_by_one(self) -> list["Request"]:
        return [replace(self, seeds=(seed,)) for seed in self.seeds]


@dataclass(frozen=True)
class EngineSpec:
    """All that a replica needs to build its engine."""

    model: ModelSettings
    settings: EngineSettings
    device: str
    deterministic: bool
    samples: int
    """The most samples that the run has in flight on one replica."""
    tokens: int
    """The tokens that they come to at their longest, prompts included."""
    shares_gpu: bool = True
    """With a trainer rank."""
    takes_turns: bool = False
    """Whether it holds that GPU only from a refit until it is told to `forget`."""
    replica: int = 0
    """Which of `settings.replicas` this is."""
    refit: RefitSettings = field(default_factory=RefitSettings)
    flow: FlowSettings | None = None
    lora: LoraSettings | None = None
    seed: int = 0
    """Of random weights, for an engine that builds the frozen model itself."""
    sample_seconds: float = 1800
    """How long a call to a server may block its thread."""
    admin_key: str | None = field(
        default_factory=lambda: os.environ.get(KEY_VARIABLE, "").strip() or None, repr=False
    )
    """Of attached servers. Read where the spec is made. It is no setting, so is never stored."""

    @property
    def sharers(self) -> int:
        """Replicas that compute on the same cores. With more threads than cores, all stall."""
        return self.settings.replicas if self.device == "cpu" and self.shares_gpu else 1


class Engine(Protocol):
    """Starts with no weights. A refit is `pause`, `load` for each bucket, then `resume`."""

    async def describe(self) -> Descriptor: ...

    async def generate(self, request: Request) -> list[Trajectory]:
        """Returns rendered samples. Raises `NoWeightsError` without verified weights."""
        ...

    async def pause(self, link: Link) -> None:
        """Returns once the weights may be overwritten. Requests wait from here on."""
        ...

    async def load(self, bucket: Bucket) -> None:
        """Copies the bucket's tensors into the model, and proves that they arrived."""
        ...

    async def resume(self, version: Version | None) -> None:
        """Serves as `version`, provided that every tensor was loaded since `pause`.

        None ends a refit of zeros (see `Descriptor.needs_blank`), after which requests still wait.
        """
        ...

    async def forget(self) -> None:
        """Gives up the weights and the link, and fails the requests that wait."""
        ...

    async def close(self) -> None: ...
