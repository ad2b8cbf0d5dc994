"""The settings that every kind of reward has."""

import json
from abc import abstractmethod
from typing import Any, ClassVar, Literal

from pydantic import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
)

from runtime.errors import RewardError
from runtime.models import model_folder
from runtime.rewards.base import Reward
from runtime.section import Section
from runtime.trajectory import Row


class CommonSettings(Section):
    needs: ClassVar[Literal["text", "audio", "frames"] | None] = None
    """What the policy must produce for this reward."""
    uses_model: ClassVar[bool] = False

    name: str
    """What the reward is called in the logs."""
    weight: float = 1.0
    """Its factor in a sample's total reward."""
    timeout: PositiveFloat = 300
    """Seconds after which scoring counts as failed."""
    concurrency: PositiveInt = 32
    """Groups scored at a time."""
    queue: NonNegativeInt = 256
    """Groups that may wait for their turn."""

    def check_row(self, prompt: str | list[dict[str, Any]], row: Row) -> None:
        """Raises `DataError` for a row that this reward cannot score."""

    def check(self) -> None:
        """Raises `RewardError` if `build` is bound to fail. Loads no weights."""

    def download(self) -> None:
        """Fetches the weights that `build` needs."""

    @abstractmethod
    def build(self, device: str, deterministic: bool) -> Reward:
        """With `deterministic`, a group's scores never depend on the other groups."""


def require_model(reward: str, model: str, wanted: str, title: str) -> None:
    """`wanted` is its `model_type`, or how the name of its class ends."""
    try:
        config = json.loads((model_folder(model, weights=False) / "config.json").read_text())
    except (OSError, ValueError) as error:
        raise RewardError(f"cannot load the reward '{reward}': {error}") from None
    kind, (made_as, *_) = config.get("model_type"), config.get("architectures") or [""]
    if kind != wanted and not made_as.endswith(wanted):
        raise RewardError(
            f"the reward '{reward}' needs {title}, but '{model}' is a {made_as or kind}"
        )
