"""Every setting of a run. Each part of the runtime is given only its own section."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from runtime.rewards.settings import RewardSettings
from runtime.section import Section

Fraction = Annotated[float, Field(ge=0, lt=1)]


class ModelSettings(Section):
    path: str
    """A model folder, or a name on the Hugging Face hub."""
    random_weights: bool = False
    """Starts from seeded random weights; the folder needs only a config and a tokenizer."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of engine and trainer alike. `auto` is bfloat16 on a GPU and float32 on a CPU."""


class DataSettings(Section):
    train: Path
    """A JSONL file. Each row has a `prompt`: a text, or a list of chat messages."""
    eval: Path | None = None
    """Held-out rows. Without them nothing is evaluated."""


class RolloutSettings(Section):
    prompts: PositiveInt = 16
    """Prompts in a step."""
    group: PositiveInt = 8
    """Samples of each prompt."""
    max_length: PositiveInt = 256
    """The most tokens, or rows of audio codes, in a sample."""
    temperature: PositiveFloat = 1.0
    """Applied by the engine and by the trainer."""
    max_staleness: NonNegativeInt = 0
    """How many steps generation may run ahead of training. 0 is on-policy."""
    top_k: int | None = None
    """Refused unless off."""
    top_p: float | None = None
    """Refused unless off."""
    repetition_penalty: float | None = None
    """Refused unless off."""
    ignore_stop: bool = False
    """Runs every sample to `max_length`, for benchmarks."""
    timeout: PositiveFloat = 1800
    """Seconds that one group may take to generate, waiting included."""

    @model_validator(mode="after")
    def _sampling_is_neutral(self) -> Self:
        for name, off in (("top_k", (0, -1)), ("top_p", (1,)), ("repetition_penalty", (1,))):
            if (value := getattr(self, name)) is not None and value not in off:
                raise ValueError(
                    f"{name}={value} samples from another distribution than the one that the "
                    "trainer scores, which biases the gradient. Remove it; to sharpen sampling, "
                    "lower rollout.temperature"
                )
        return self


class EngineSettings(Section):
    kind: Literal["embedded"] = "embedded"
    """What generates the samples."""
    replicas: PositiveInt = 1
    """Copies of the engine."""
    concurrency: PositiveInt = 128
    """Groups that a replica works on at once."""
    queue: NonNegativeInt = 256
    """Groups that may wait at a replica; further ones are turned away and sent again."""
    max_batch: PositiveInt = 256
    """Samples that the embedded engine decodes together."""
    cache_tokens: PositiveInt | None = None
    """Size of the KV cache. By default what a full batch needs, up to a quarter of memory."""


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


class RefitSettings(Section):
    bucket_mb: PositiveFloat = 1024
    """Size of the buffer that carries weights. It grows to hold the largest tensor."""
    timeout: PositiveFloat = 120
    """Seconds that a replica has for each part of a refit."""
    start_timeout: PositiveFloat = 1800
    """Seconds that a replica has to start."""


class CheckpointSettings(Section):
    every: PositiveInt = 20
    """Steps between checkpoints. The last step always writes one."""
    keep: PositiveInt = 2
    """How many of the newest are kept."""


class EvalSettings(Section):
    every: PositiveInt = 20
    """Steps between evaluations. One always runs before the first step and after the last."""
    samples: PositiveInt = 1
    """Samples of each held-out prompt."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. By default `rollout.temperature`."""


class Settings(Section):
    format: Literal[1] = 1
    """The version of the run folder's format."""
    about: str = ""
    """A note, shown when the run starts."""
    output: Path
    """The run folder. The same one resumes."""
    steps: NonNegativeInt = 100
    """Training steps. Raise it to go on with a finished run."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the order of prompts, every sample's random stream, and random weights."""
    deterministic: bool = False
    """Makes CPU reruns bit-equal, by giving up batching across groups."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses GPUs where there are any."""
    model: ModelSettings
    data: DataSettings
    rewards: tuple[RewardSettings, ...] = ()
    """A sample's reward is their weighted sum."""
    rollout: RolloutSettings = RolloutSettings()
    engine: EngineSettings = EngineSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    train: TrainSettings = TrainSettings()
    sft: SftSettings | None = None
    """A supervised warm start, run before the first step."""
    refit: RefitSettings = RefitSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.train.updates > self.rollout.prompts:
            raise ValueError(
                f"train.updates={self.train.updates} exceeds rollout.prompts="
                f"{self.rollout.prompts}; each update needs a prompt of its own"
            )
        if (largest := max(self.rollout.group, self.eval.samples)) > self.engine.max_batch:
            raise ValueError(
                f"a group of {largest} samples exceeds engine.max_batch={self.engine.max_batch}"
            )
        if len(names := [reward.name for reward in self.rewards]) > len(set(names)):
            raise ValueError(f"rewards need distinct names, not {names}; give each a `name`")
        if self.deterministic and self.rollout.max_staleness:
            raise ValueError(
                "deterministic needs rollout.max_staleness=0: otherwise timing decides which "
                "weights sample a prompt"
            )
        return self
