"""What a reward is given, and what it must offer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from runtime.audio import Audio
from runtime.trajectory import Row, Score


@dataclass(frozen=True)
class Sample:
    """One generated sample, as a reward sees it."""

    prompt: str | list[dict[str, Any]]
    """The row's prompt: a text or a chat."""
    completion: str | None = None
    audio: Audio | None = None
    row: Row = field(default_factory=dict)
    """The whole data row, with its extra columns."""
    truncated: bool = False
    """Whether generation hit `rollout.max_length`."""


class Reward(Protocol):
    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        """Scores one group, in order. A scorer's failure is a `Score` with no reward."""
        ...
