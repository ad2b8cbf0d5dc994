"""Every setting of a run. Each part of the runtime is given only its own section."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from runtime.config.agent import AgentSettings
from runtime.config.engine import EngineSettings, RefitSettings, whole_pages
from runtime.config.flow import FLOW_DEFAULTS, FlowSettings
from runtime.config.train import (
    CheckpointSettings,
    ObjectiveSettings,
    SftSettings,
    TrainSettings,
    lora_over,
)
from runtime.rewards.settings import RewardSettings
from runtime.section import Reference, Section


class ModelSettings(Section):
    path: str
    """A model folder, or a name on the Hugging Face hub."""
    random_weights: bool = False
    """Starts from seeded random weights; the folder needs only a config and a tokenizer."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of engine and trainer alike. `auto` is bfloat16 on a GPU and float32 on a CPU."""
    family: Reference | None = None
    """Your own `Family`, as `path/to/file.py:Class`. By default the one for its `model_type`."""


class DataSettings(Section):
    train: Path
    """A JSONL, JSON, CSV, TSV, Parquet or text file; a folder or a `*` pattern; or `hf://datasets/…`."""
    eval: Path | None = None
    """Held-out rows. Without them nothing is evaluated."""
    column: str = "prompt"
    """The column that holds the prompt: a text, or a chat. `a.b` looks inside column `a`."""
    media: tuple[str, ...] = ()
    """More columns that hold a path, relative to the data file. Rewards get it made absolute."""
    skip: tuple[NonNegativeInt, ...] = ()
    """The `prompt_id`s of training rows to set aside. Others are drawn in their place."""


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
    replace_flat: NonNegativeInt = 0
    """How often a group whose rewards are all alike is replaced by one of another prompt."""
    top_k: int | None = None
    """Refused unless off."""
    top_p: float | None = None
    """Refused unless off."""
    repetition_penalty: float | None = None
    """Refused unless off."""
    ignore_stop: bool = False
    """Runs every sample to `max_length`, for benchmarks."""
    timeout: PositiveFloat = 1800
    """Seconds that one group may take to generate, its wait in the replica's queue included."""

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


class EvalSettings(Section):
    every: PositiveInt = 20
    """Steps between evaluations. One always runs before the first step and after the last."""
    samples: PositiveInt = 1
    """Samples of each held-out prompt."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. By default `rollout.temperature`."""
    max_length: PositiveInt | None = None
    """By default `rollout.max_length`."""
    rewards: tuple[RewardSettings, ...] = ()
    """What judges the held-out samples. By default `rewards`."""


class LogSettings(Section):
    tensorboard: bool = False
    """Copies the metrics to `tensorboard/` in the run folder."""
    wandb: str | None = None
    """A Weights & Biases project to copy the metrics and settings to."""


class PlacementSettings(Section):
    reward_gpus: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of a GPU that each reward model reserves. With 0 it shares a trainer rank's."""
    separate_nodes: bool = False
    """Keeps the engines off the trainer's nodes."""
    take_turns: bool = False
    """Engine and trainer leave their shared GPU to each other, for models that do not fit twice."""
    gpu_gib: PositiveFloat = 79
    """The size of GPU that `antiphon check` compares its memory estimate with."""


class ServeSettings(Section):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")] = "default"
    """Under which `antiphon serve up` starts the apps, and a run looks for its engines."""


class Settings(Section):
    format: Literal[1] = 1
    """The version of the run folder's format."""
    about: str = ""
    """A note, shown at the start unless the model, the data or the rewards are overridden."""
    output: Path
    """The run folder. The same one resumes."""
    steps: NonNegativeInt = 100
    """Training steps. Raise it to go on with a finished run."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides the order of prompts, every sample's random stream, and random weights."""
    restarts: NonNegativeInt = 3
    """How often, between two checkpoints, a run starts again after its trainer or an actor died."""
    deterministic: bool = False
    """Makes CPU reruns bit-equal, by giving up batching across groups."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` uses GPUs where there are any."""
    model: ModelSettings
    data: DataSettings
    rewards: tuple[RewardSettings, ...] = ()
    """A sample's reward is their weighted sum."""
    agent: AgentSettings | None = None
    """Makes each sample an agent's attempt, of any number of calls to the model."""
    accept_edited_code: bool = False
    """Resumes although a reward's or the agent's file has changed. Earlier scores stay."""
    rollout: RolloutSettings = RolloutSettings()
    flow: FlowSettings | None = None
    """For image and video models. It also changes a few defaults of other sections."""
    engine: EngineSettings = EngineSettings()
    objective: ObjectiveSettings = ObjectiveSettings()
    train: TrainSettings = TrainSettings()
    sft: SftSettings | None = None
    """A supervised warm start, run before the first step."""
    refit: RefitSettings = RefitSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    eval: EvalSettings = EvalSettings()
    log: LogSettings = LogSettings()
    placement: PlacementSettings = PlacementSettings()
    serve: ServeSettings = ServeSettings()

    @model_validator(mode="before")
    @classmethod
    def _flow_has_its_own_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict) or given.get("flow") is None:
            return given
        filled = {
            key: defaults | section
            for key, defaults in FLOW_DEFAULTS.items()
            if isinstance(section := given.get(key, {}), dict)
        }
        if train := filled.get("train"):
            train["lora"] = lora_over(FLOW_DEFAULTS["train"]["lora"], train["lora"])
        return given | filled

    @property
    def all_rewards(self) -> tuple[RewardSettings, ...]:
        return self.rewards + (self.eval.rewards if self.data.eval else ())

    @property
    def eval_rewards(self) -> tuple[RewardSettings, ...]:
        return self.eval.rewards or self.rewards

    @property
    def eval_length(self) -> int:
        return self.eval.max_length or self.rollout.max_length

    @property
    def code(self) -> dict[str, str]:
        """The user's code that it names, by setting."""
        family = {"model.family": self.model.family} if self.model.family else {}
        return family | self.named("function")

    def named(self, key: str) -> dict[str, str]:
        """The values that the rewards and the agent give for `key`, by setting."""
        parts: dict[str, object] = {"agent": self.agent}
        for section, rewards in (("rewards", self.rewards), ("eval.rewards", self.eval.rewards)):
            parts |= {f"{section}.{index}": reward for index, reward in enumerate(rewards)}
        values = {f"{name}.{key}": getattr(part, key, None) for name, part in parts.items()}
        return {setting: value for setting, value in values.items() if value}

    def engine_size(self, longest_prompt: int) -> tuple[int, int]:
        """The most samples in flight on one replica, and their tokens with their prompts."""
        rollout, engine = self.rollout, self.engine
        group = max(rollout.group, self.eval.samples if self.data.eval else 0)
        in_flight = math.ceil(rollout.prompts * (rollout.max_staleness + 1) / engine.replicas)
        groups = min(in_flight, engine.max_batch // group)
        length = max(rollout.max_length, self.eval_length if self.data.eval else 0)
        prompts = group if self.agent else 1
        tokens = prompts * whole_pages(longest_prompt) + group * whole_pages(length)
        return groups * group, groups * tokens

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
        for rewards in (self.rewards, self.eval.rewards):
            names = [part.name for part in (*rewards, self.agent) if part]
            if len(names) > len(set(names)):
                raise ValueError(f"rewards need distinct names, not {names}; give each a `name`")
        if self.deterministic and self.rollout.max_staleness:
            raise ValueError(
                "deterministic needs rollout.max_staleness=0: otherwise timing decides which "
                "weights sample a prompt"
            )
        if self.placement.take_turns:
            is_apart = self.engine.gpus or self.placement.separate_nodes
            if self.rollout.max_staleness or self.engine.kind != "embedded" or is_apart:
                raise ValueError(
                    "placement.take_turns needs the embedded engine on the trainer's GPUs, and "
                    "rollout.max_staleness=0, so that sampling and training never overlap"
                )
        return self
