"""What a policy did: the types that travel from the engine, through the ledger, to the trainer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from runtime.audio import Audio
from runtime.errors import TrajectoryError
from runtime.pictures import Image, Video

Row = Mapping[str, Any]
Message = dict[str, Any]
Ids = NDArray[np.int32]
Mask = NDArray[np.bool_]
Floats = NDArray[np.float32]

PLACEHOLDER = -100


class Version(NamedTuple):
    """Weights after `step` training steps, published by the run's `incarnation`-th start."""

    incarnation: int
    step: int


class Stop(StrEnum):
    FINISHED = "finished"
    TRUNCATED = "truncated"


@dataclass(frozen=True)
class Prompt:
    id: int
    """The row's position in its file, from 0."""
    row: Row
    tokens: Ids
    """Tokenised once, so the engine and the trainer condition on the same ids."""
    codes: Ids | None = None
    """[R, Q]. Rows that stand, in order, where `tokens` has a `PLACEHOLDER`: a voice to clone."""


@dataclass(frozen=True)
class Output:
    """Actions rendered for people and rewards."""

    text: str | None = None
    audio: Audio | None = None
    media: str | None = None
    """Once stored, the media is released, and this is its path in the run folder."""
    image: Image | None = None
    video: Video | None = None
    """Its soundtrack is `audio` too."""
    messages: Sequence[Message] | None = None
    """An agent's conversation, as its last call left it."""


@dataclass(frozen=True)
class Trajectory:
    """One sample of L steps. A step is a row of Q cells; a token or a latent is one cell."""

    actions: NDArray[Any]
    """int32 [L, Q]: complete rows, forced cells included. Or float32 [L, ...]: latents."""
    mask: Mask
    """[L, Q]. The cells that the policy sampled."""
    logprobs: Floats
    """[L]. The sampler's log-probability of each row: the sum over its sampled cells."""
    versions: Ids
    """[L, 2]. The `Version` of the weights that sampled each row."""
    stop: Stop
    output: Output = Output()
    context: Mapping[str, Floats] = field(default_factory=dict)
    """What the steps depended on besides the prompt's tokens and each other. An array that
    samples share is sent and stored once."""
    parents: Ids | None = None
    """[L]. An agent's calls form a tree, their prompts and tool results included. Its rows are in
    depth-first order, and this is the row that each follows, or -1. None is one unbranched run."""

    def __post_init__(self) -> None:
        is_latent = self.actions.dtype == np.float32 and self.actions.ndim > 2
        if not (is_latent or self.actions.ndim == 2) or not self.actions.size:
            raise TrajectoryError(f"actions must be [steps, cells], not {list(self.actions.shape)}")
        steps = len(self.actions)
        for name, array, dtype, shape in (
            ("actions", self.actions, np.float32 if is_latent else np.int32, self.actions.shape),
            ("mask", self.mask, np.bool_, (steps, 1) if is_latent else self.actions.shape),
            ("logprobs", self.logprobs, np.float32, (steps,)),
            ("versions", self.versions, np.int32, (steps, 2)),
        ):
            if array.dtype != dtype or array.shape != shape:
                raise TrajectoryError(
                    f"{name} must be {np.dtype(dtype)} {list(shape)}, "
                    f"not {array.dtype} {list(array.shape)}"
                )
        # A latent's is a density, which may exceed 1.
        if not (np.isfinite(self.logprobs) & (is_latent | (self.logprobs <= _ROUNDING))).all():
            raise TrajectoryError("log-probabilities must be finite and at most 0")

    def __len__(self) -> int:
        return len(self.actions)

    @property
    def length(self) -> int:
        """The steps that the policy took. An agent's context is not among them."""
        return len(self if self.parents is None else np.flatnonzero(self.mask))

    def check_actions(self, cells: int, choices: int) -> None:
        """Refuses actions that a model with this action space cannot have taken."""
        if self.actions.shape[1] != cells:
            raise TrajectoryError(f"a step has {self.actions.shape[1]} cells, not {cells}")
        if self.actions.min() < 0 or self.actions.max() >= choices:
            raise TrajectoryError(f"an action lies outside 0 to {choices - 1}")


_ROUNDING = 1e-3


def versions_of(version: Version, steps: int) -> Ids:
    return np.full((steps, 2), version, np.int32)


@dataclass(frozen=True)
class Score:
    """A reward's verdict. `reward` is None when the scorer failed, and `failure` says why."""

    reward: float | None
    failure: str | None = None
    details: Mapping[str, float | str] = field(default_factory=dict)
    """Logged with the sample; numbers are also averaged into the step's metrics."""
    is_forfeit: bool = False
    """The policy left nothing to score. In its group, no reward is lower."""


class _Part(Protocol):
    @property
    def samples(self) -> Sequence[Trajectory]: ...

    @property
    def scores(self) -> Sequence[Score]: ...


@dataclass(frozen=True)
class Group:
    """The scored samples of one prompt, drawn as the `slot`-th prompt of `step`."""

    step: int
    slot: int
    prompt: Prompt
    samples: tuple[Trajectory, ...]
    scores: tuple[Score, ...]

    @classmethod
    def joining(cls, step: int, slot: int, prompt: Prompt, parts: Sequence[_Part]) -> Self:
        samples = tuple(sample for part in parts for sample in part.samples)
        scores = [score for part in parts for score in part.scores]
        lowest = min((score.reward for score in scores if score.reward is not None), default=None)
        settled = (replace(score, reward=lowest) if score.is_forfeit else score for score in scores)
        return cls(step, slot, prompt, samples, tuple(settled))

    @property
    def tokens(self) -> int:
        return len(self.prompt.tokens) + sum(map(len, self.samples))

    @property
    def nbytes(self) -> int:
        """Of the actions and their context, which are what can be large."""
        arrays = (a for sample in self.samples for a in (sample.actions, *sample.context.values()))
        return sum({id(array): array.nbytes for array in arrays}.values())

    def without_latents(self) -> Self:
        """What the logs still need once the trainer has had it."""

        def emptied(sample: Trajectory) -> Trajectory:
            return replace(sample, actions=np.zeros(sample.mask.shape, np.int32), context={})

        samples = (emptied(s) if s.actions.ndim > 2 else s for s in self.samples)
        return replace(self, samples=tuple(samples))

    @property
    def is_flat(self) -> bool:
        """Whether its rewards are all alike, so that it has nothing to teach."""
        return len({score.reward for score in self.scores} - {None}) < 2

    @property
    def weight_steps(self) -> tuple[int, int]:
        """The oldest and the newest weights that sampled any step of the group."""
        steps = np.concatenate([sample.versions[:, 1] for sample in self.samples])
        return int(steps.min()), int(steps.max())
