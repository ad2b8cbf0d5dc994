"""The kinds of reward that a recipe may list. Only `build` imports torch or transformers."""

import json
import os
from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from runtime.batching import Batcher
from runtime.config.engine import ServerUrl
from runtime.data.voices import measure
from runtime.errors import DataError, RewardError
from runtime.http_client import Client
from runtime.imports import require
from runtime.models import model_folder
from runtime.rewards.asr import AsrReward, isolate_failures
from runtime.rewards.base import Reward
from runtime.rewards.duration import DurationReward
from runtime.rewards.error_rate import Script
from runtime.rewards.exact_match import ExactMatchReward, answer_of
from runtime.rewards.function import FunctionReward
from runtime.rewards.languages import language_code
from runtime.rewards.remote_asr import QWEN3_LANGUAGES, RemoteAsr
from runtime.rewards.scorer_url import HttpReward
from runtime.section import Reference, Section
from runtime.trajectory import Row
from runtime.user_code import load_function

_KEY_VARIABLE = "ANTIPHON_REWARD_KEY"


class _Common(Section):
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


def _require_model(reward: str, model: str, wanted: tuple[str, ...], title: str) -> None:
    try:
        config = (model_folder(model, weights=False) / "config.json").read_text()
        model_type = json.loads(config).get("model_type")
    except (OSError, ValueError) as error:
        raise RewardError(f"cannot load the reward '{reward}': {error}") from None
    if model_type not in wanted:
        raise RewardError(f"the reward '{reward}' needs {title}, but '{model}' is a {model_type}")


class WhisperSettings(_Common):
    """One minus the error rate of Whisper's transcript against the prompt."""

    needs = "audio"
    uses_model = True

    kind: Literal["whisper"] = "whisper"
    name: str = "whisper"
    model: str = "openai/whisper-large-v3-turbo"
    """A Whisper model's folder, or its name on the hub."""
    language: Annotated[str, AfterValidator(language_code)] = "en"
    """The language of rows that have no `language` column."""
    batch_size: PositiveInt = 32
    """Clips in one forward pass."""
    window: float = Field(30, ge=1, le=30)
    """Seconds that a clip is padded to, if it fits. Under 30 is faster, and less accurate."""
    random_weights: bool = False
    """For benchmarks: loads no weights, and transcribes noise too."""
    forced_tokens: PositiveInt = 32
    """With `random_weights`, the length of every transcript."""

    def check_row(self, prompt: str | list[dict[str, Any]], row: Row) -> None:
        Script.of_row(prompt, row, self.language)

    def check(self) -> None:
        _require_model(self.name, self.model, ("whisper",), "Whisper")

    def download(self) -> None:
        model_folder(self.model, weights=not self.random_weights)

    def build(self, device: str, deterministic: bool) -> Reward:
        from runtime.rewards.whisper import Whisper

        whisper = Whisper(
            self.model,
            device,
            batch_size=self.batch_size,
            window=self.window,
            forced_tokens=self.forced_tokens if self.random_weights else None,
        )
        transcribe = partial(isolate_failures, whisper.transcribe)
        batcher = Batcher(transcribe, 1 if deterministic else self.batch_size)
        return AsrReward(batcher, self.language, self.timeout, needs_voice=not self.random_weights)


class Qwen3AsrSettings(_Common):
    """The same as `whisper`, with the transcript from a Qwen3-ASR server."""

    needs = "audio"

    kind: Literal["qwen3_asr"] = "qwen3_asr"
    name: str = "qwen3_asr"
    url: ServerUrl
    """A running server with /v1/audio/transcriptions."""
    model: str | None = None
    """The name under which it serves the model, if it wants one."""
    language: Annotated[str, AfterValidator(language_code)] = "en"
    """The language of rows that have no `language` column."""
    requests: PositiveInt = 32
    """Clips at the server at a time."""

    def check_row(self, prompt: str | list[dict[str, Any]], row: Row) -> None:
        if (language := Script.of_row(prompt, row, self.language).language) not in QWEN3_LANGUAGES:
            raise DataError(f"Qwen3-ASR does not know the language '{language}'")

    def build(self, device: str, deterministic: bool) -> Reward:
        recogniser = RemoteAsr(self.url, self.model, 1 if deterministic else self.requests)
        return AsrReward(recogniser, self.language, self.timeout)


class DurationSettings(_Common):
    """1 for speech of about the right length, falling towards 0 for shorter and longer."""

    needs = "audio"

    kind: Literal["duration"] = "duration"
    name: str = "duration"
    letters_per_second: PositiveFloat = 15
    """The pace, spaces included, for rows that have no `seconds` column."""
    tolerance: NonNegativeFloat = 0.2
    """A length within a factor of 1 + `tolerance` counts as right."""

    def check_row(self, prompt: str | list[dict[str, Any]], row: Row) -> None:
        self.build("cpu", True).wanted_seconds(prompt, row)

    def build(self, device: str, deterministic: bool) -> DurationReward:
        return DurationReward(self.letters_per_second, self.tolerance)


class SpeakerSettings(_Common):
    """How alike the voice is to the row's `reference_audio`, from -1 to 1."""

    needs = "audio"
    uses_model = True

    kind: Literal["speaker"] = "speaker"
    name: str = "speaker"
    model: str = "microsoft/wavlm-base-plus-sv"
    """An x-vector model's folder, or its name on the hub."""

    def check_row(self, prompt: str | list[dict[str, Any]], row: Row) -> None:
        if not isinstance(file := row.get("reference_audio"), str) or not file:
            raise DataError(f"the reward '{self.name}' needs a `reference_audio` path")
        measure(Path(file))

    def check(self) -> None:
        kinds = "wavlm", "wav2vec2", "unispeech-sat"
        _require_model(self.name, self.model, kinds, "an x-vector model")

    def download(self) -> None:
        self._folder()

    def build(self, device: str, deterministic: bool) -> Reward:
        from runtime.rewards.speaker import SpeakerReward

        return SpeakerReward(self._folder(), device, self.timeout)

    def _folder(self) -> Path:
        # These were published before safetensors. torch reads only tensors from such a file.
        return model_folder(self.model, also=["pytorch_model.bin"])


class PickScoreSettings(_Common):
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
        _require_model(self.name, self.model, ("clip",), "CLIP")

    def download(self) -> None:
        model_folder(self.model)

    def build(self, device: str, deterministic: bool) -> Reward:
        from runtime.rewards.pickscore import PickScore, PickScoreReward

        model = PickScore(self.model, device, self.batch_size)
        batcher = Batcher(model, 1 if deterministic else self.batch_size)
        return PickScoreReward(batcher, self.frames, self.timeout)


class PythonSettings(_Common):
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


class ExactMatchSettings(_Common):
    """1 for a finished completion that, stripped, equals the row's `answer`; else 0."""

    needs = "text"

    kind: Literal["exact_match"] = "exact_match"
    name: str = "exact_match"

    def check_row(self, prompt: str | list[dict[str, Any]], row: Row) -> None:
        answer_of(row)

    def build(self, device: str, deterministic: bool) -> Reward:
        return ExactMatchReward()


class MathSettings(_Common):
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


class HttpSettings(_Common):
    """A scorer of your own, which is posted each group as JSON."""

    kind: Literal["http"] = "http"
    name: str = "http"
    url: ServerUrl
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
