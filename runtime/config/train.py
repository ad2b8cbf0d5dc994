"""Settings of the objective and the trainer."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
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
    """Weight of the KL penalty to the starting model. Without LoRA, it needs a frozen copy."""
    std: Literal["group", "batch"] = "group"
    """Whose deviation divides an advantage. With `batch`, training waits for the whole step."""
    average: Literal["step", "sample"] = "step"
    """Whether each step, or each sample, counts equally."""
    max_gap: PositiveFloat = 0.1
    """Stops the run when engine and trainer differ by more, on average per cell."""
    max_gap_p99: PositiveFloat = 2.0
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
    tensor: PositiveInt = 1
    """Ranks that split each layer's matrices or experts, and the tokens between layers."""
    pipeline: PositiveInt = 1
    """Stages that each hold a run of layers."""
    context: PositiveInt = 1
    """Ranks that split a micro-batch's tokens, and in attention its heads."""
    expert: PositiveInt = 1
    """Ranks that each hold a share of the experts, and take a share of the batch."""
    data: PositiveInt = 1
    """Copies of all that, which share out the batch and Adam's state."""

    @property
    def ranks(self) -> int:
        return self.tensor * self.pipeline * self.context * self.shares

    @property
    def shares(self) -> int:
        """How many ways the batch is split."""
        return self.expert * self.data


class LoraSettings(Section):
    rank: PositiveInt = 16
    """Of the adapter on each attention and dense MLP projection."""
    alpha: PositiveFloat = 32
    """An adapter's product is scaled by `alpha / rank`."""


def lora_section(given: Any) -> Any:
    """Writes out the short forms of `train.lora`."""
    if str(given).lower() in ("true", "false", "0"):
        return {} if str(given).lower() == "true" else None
    return {"rank": given} if isinstance(given, int | str) else given


def lora_over(earlier: Any, given: Any) -> Any:
    """What `given` leaves unsaid stays as it was."""
    earlier, given = lora_section(earlier), lora_section(given)
    return earlier | given if isinstance(earlier, dict) and isinstance(given, dict) else given


class TrainSettings(OptimizerSettings):
    updates: PositiveInt = 1
    """Optimizer updates in a step, each on its own share of the prompts."""
    tokens_per_microbatch: PositiveInt = 8192
    """Trades memory for speed. It does not change the update."""
    recompute: bool = False
    """Keeps only each layer's input, and computes the rest again for the gradient."""
    parallel: ParallelSettings = ParallelSettings()
    lora: LoraSettings | None = None
    """Trains adapters, and freezes the model. A number sets its `rank`, and leaves `alpha`."""
    timeout: PositiveFloat = 1800
    """Seconds that a trainer rank waits for the others."""

    _as_section = field_validator("lora", mode="before")(lora_section)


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
    minutes: PositiveFloat = 30
    """One is also written when this long has passed since the last."""
    grace: PositiveFloat = 300
    """Seconds that the trainer has to write one after SIGTERM."""
    keep: PositiveInt = 2
    """How many of the newest are kept."""
    media_mb: PositiveFloat | None = 2048
    """The most that training samples' media may fill, the oldest going first; `null` keeps all."""
