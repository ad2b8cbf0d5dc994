"""Settings of the objective and the trainer."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from runtime.section import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]


class ObjectiveSettings(Section):
    clip_low: Fraction = 0.2
    """The ratio is clipped below at 1 - `clip_low`."""
    clip_high: NonNegativeFloat = 0.28
    """The ratio is clipped above at 1 + `clip_high`."""
    importance_cap: Annotated[float, Field(ge=1)] = 2.0
    """The largest weight that corrects for the gap between sampler and trainer."""
    kl: NonNegativeFloat = 0.0
    """Weight of the KL penalty to the starting model. Above 0, a frozen copy is kept."""
    average: Literal["step", "sample"] = "step"
    """Whether each step, or each sample, counts equally."""
    max_gap: PositiveFloat = 0.1
    """Stops the run when engine and trainer differ by more, on average per cell."""
    max_gap_p99: PositiveFloat = 1.0
    """The same bound on the 99th percentile."""
    max_stale_gap: PositiveFloat = 1.0
    """The bound on the average for steps that older weights sampled."""


class OptimizerSettings(Section):
    lr: NonNegativeFloat = 1e-6
    """Adam's learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate falls to 0 over the run."""
    warmup_steps: NonNegativeInt = 0
    """Steps over which the learning rate rises."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    """Adam's decay rates."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled; norms are exempt."""
    max_grad_norm: PositiveFloat = 1.0
    """Larger gradients are scaled down to this norm."""


class ParallelSettings(Section):
    data: PositiveInt = 1
    """Trainer ranks that each take a share of the batch."""

    @property
    def ranks(self) -> int:
        return self.data


class TrainSettings(OptimizerSettings):
    updates: PositiveInt = 1
    """Optimizer updates in a step, each on its own share of the prompts."""
    tokens_per_microbatch: PositiveInt = 8192
    """Trades memory for speed. It does not change the update."""
    parallel: ParallelSettings = ParallelSettings()
    timeout: PositiveFloat = 1800
    """Seconds that a trainer rank waits for the others."""


class SftSettings(OptimizerSettings):
    data: Path | None = None
    """Rows of `prompt` and `completion` (text) or `codes` (speech). By default `data.train`."""
    steps: PositiveInt = 100
    """Supervised steps."""
    batch: PositiveInt = 16
    """Rows in a step."""
    lr: NonNegativeFloat = 1e-5
    """Adam's learning rate."""


class CheckpointSettings(Section):
    every: PositiveInt = 20
    """Steps between checkpoints. The last step always writes one."""
    keep: PositiveInt = 2
    """How many of the newest are kept."""
