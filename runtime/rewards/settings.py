"""The kinds of reward that a recipe may list. Only `build` imports torch or transformers."""

import os
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from runtime.batching import Batcher
from runtime.config.engine import storable_url
from runtime.http_client import Client
from runtime.imports import require
from runtime.models import model_folder
from runtime.rewards.base import Reward
from runtime.rewards.common import CommonSettings, require_model
from runtime.rewards.exact_match import ExactMatchReward, answer_of
from runtime.rewards.function import FunctionReward
from runtime.rewards.scorer_url import HttpReward
from runtime.rewards.speech.settings import (
    DurationSettings,
    Qwen3AsrSettings,
    SpeakerSettings,
    WhisperSettings,
)
from runtime.section import Reference
from runtime.trajectory import Row
from runtime.user_code import load_function

_KEY_VARIABLE = "ANTIPHON_REWARD_KEY"


class PickScoreSettings(CommonSettings):
    """How much people would prefer the image, or the video's frames, for the prompt."""

    needs = "frames"
    uses_model = True

    kind: Literal["pickscore"] = "pickscore"
    name: str = "pickscore"
    model: str = "yuvalkirstain/PickScore_v1"
    """A CLIP model's folder, or its name on the hub."""
    frames: PositiveInt = 8
    """How many of a video's are scored, evenly spread."""
    batch_size: PositiveInt = 64
    """Frames in one forward pass."""

    def check(self) -> None:
        require_model(self.name, self.model, "clip", "CLIP")

    def download(self) -> None:
        model_folder(self.model)

    def build(self, device: str, deterministic: bool) -> Reward:
        from runtime.rewards.pickscore import PickScore, PickScoreReward

        model = PickScore(self.model, device, self.batch_size)
        batcher = Batcher(model, 1 if deterministic else self.batch_size)
        return PickScoreReward(batcher, self.frames, self.timeout)


class PythonSettings(CommonSettings):
    """Your own function, sync or async, from one `Sample` to a number."""

    kind: Literal["python"] = "python"
    function: Reference
    """Where it is: `package.module:name` or `path/to/file.py:name`."""
    calls: PositiveInt = 32
    """Calls that may run at a time. Use 1 for a function that is not thread-safe."""

    @model_validator(mode="before")
    @classmethod
    def _name_after_function(cls, given: Any) -> Any:
        if isinstance(given, dict):
            return {"name": str(given.get("function")).rpartition(":")[2]} | given
        return given

    def check(self) -> None:
        load_function(self.function, "reward", "sample")

    def build(self, device: str, deterministic: bool) -> Reward:
        function = load_function(self.function, "reward", "sample")
        return FunctionReward(function, timeout=self.timeout, calls=self.calls)


class ExactMatchSettings(CommonSettings):
    """1 for a finished completion that, stripped, equals the row's `answer`; else 0."""

    needs = "text"

    kind: Literal["exact_match"] = "exact_match"
    name: str = "exact_match"

    def check_row(self, prompt: str | list[dict[str, Any]], row: Row) -> None:
        answer_of(row)

    def build(self, device: str, deterministic: bool) -> Reward:
        return ExactMatchReward()


class MathSettings(CommonSettings):
    """1 for a finished completion whose final answer is mathematically the row's `answer`."""

    needs = "text"

    kind: Literal["math"] = "math"
    name: str = "math"
    calls: PositiveInt = 4
    """Processes that check answers side by side."""

    def check_row(self, prompt: str | list[dict[str, Any]], row: Row) -> None:
        answer_of(row)

    def check(self) -> None:
        require("math_verify")

    def build(self, device: str, deterministic: bool) -> Reward:
        from runtime.rewards.maths import MathReward

        return MathReward(self.calls, self.timeout)


class HttpSettings(CommonSettings):
    """A scorer of your own, which is posted each group as JSON."""

    kind: Literal["http"] = "http"
    name: str = "http"
    url: Annotated[str, AfterValidator(lambda url: storable_url(url, _KEY_VARIABLE))]
    """Where to post. A bearer key for it is read from ANTIPHON_REWARD_KEY."""
    # Read where the command runs. It is no setting, so is never stored.
    _key: str = PrivateAttr(default_factory=lambda: os.environ.get(_KEY_VARIABLE, "").strip())

    def build(self, device: str, deterministic: bool) -> Reward:
        return HttpReward(Client(self.url, self._key, _KEY_VARIABLE), self.timeout)


RewardSettings = Annotated[
    WhisperSettings
    | Qwen3AsrSettings
    | DurationSettings
    | SpeakerSettings
    | PickScoreSettings
    | PythonSettings
    | HttpSettings
    | ExactMatchSettings
    | MathSettings,
    Field(discriminator="kind"),
]
