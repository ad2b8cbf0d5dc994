"""The rewards for speech. Only `build` imports torch or transformers."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
)

from runtime.batching import Batcher
from runtime.config.engine import ServerUrl
from runtime.data.voices import measure
from runtime.errors import DataError
from runtime.models import model_folder
from runtime.rewards.base import Reward
from runtime.rewards.common import CommonSettings, require_model
from runtime.rewards.speech.asr import AsrReward, isolate_failures
from runtime.rewards.speech.duration import DurationReward
from runtime.rewards.speech.error_rate import Script
from runtime.rewards.speech.languages import language_code
from runtime.rewards.speech.remote_asr import QWEN3_LANGUAGES, RemoteAsr
from runtime.trajectory import Row


class WhisperSettings(CommonSettings):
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
        require_model(self.name, self.model, "whisper", "Whisper")

    def download(self) -> None:
        model_folder(self.model, weights=not self.random_weights)

    def build(self, device: str, deterministic: bool) -> Reward:
        from runtime.rewards.speech.whisper import Whisper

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


class Qwen3AsrSettings(CommonSettings):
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


class DurationSettings(CommonSettings):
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


class SpeakerSettings(CommonSettings):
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
        require_model(self.name, self.model, "ForXVector", "an x-vector model")

    def download(self) -> None:
        self._folder()

    def build(self, device: str, deterministic: bool) -> Reward:
        from runtime.rewards.speech.speaker import SpeakerReward

        return SpeakerReward(self._folder(), device, self.timeout)

    def _folder(self) -> Path:
        # These were published before safetensors. torch reads only tensors from such a file.
        return model_folder(self.model, also=["pytorch_model.bin"])
