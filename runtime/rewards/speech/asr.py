"""Rewards speech by how well a recogniser hears the prompt in it."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from runtime.audio import InvalidAudioError
from runtime.errors import DataError, describe
from runtime.rewards.base import Sample
from runtime.rewards.speech.error_rate import Script
from runtime.rewards.speech.waveform import Speech, read_waveform, why_not_speech
from runtime.trajectory import Score
from runtime.user_calls import Failure

Recogniser = Callable[[list[Speech]], Awaitable[Sequence[str | Failure]]]


@dataclass(frozen=True)
class AsrReward:
    recognise: Recogniser
    language: str
    """For rows that name none."""
    timeout: float
    needs_voice: bool = True

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        prepared = await asyncio.to_thread(lambda: [self._prepare(sample) for sample in samples])
        clips = [item[1] for item in prepared if not isinstance(item, Score)]
        transcripts = iter(await self._transcribe(clips) if clips else ())
        return [
            item if isinstance(item, Score) else _judge(item[0], next(transcripts))
            for item in prepared
        ]

    def _prepare(self, sample: Sample) -> tuple[Script, Speech] | Score:
        """Returns the score itself where no transcript is needed."""
        try:
            script = Script.of_row(sample.prompt, sample.row, self.language)
        except DataError as error:
            return Score(None, str(error))
        try:
            waveform = read_waveform(sample.audio)
        except InvalidAudioError as error:
            return script.score("", str(error))
        if self.needs_voice and (fault := why_not_speech(waveform)):
            return script.score("", fault)
        return script, Speech(waveform, script.language)

    async def _transcribe(self, clips: list[Speech]) -> Sequence[str | Failure]:
        try:
            async with asyncio.timeout(self.timeout):
                return await self.recognise(clips)
        except TimeoutError:
            return [Failure(f"no transcript within {self.timeout:g} s")] * len(clips)


def _judge(script: Script, heard: str | Failure) -> Score:
    return Score(None, heard.reason) if isinstance(heard, Failure) else script.score(heard)


def isolate_failures(
    transcribe: Callable[[list[Speech]], list[str]], clips: list[Speech]
) -> list[str | Failure]:
    """Halves a batch that fails: a bad clip then fails alone, and one too big for memory fits."""
    try:
        return list(transcribe(clips))
    except Exception as error:
        if len(clips) == 1:
            return [Failure(describe(error))]
    middle = len(clips) // 2
    return [
        *isolate_failures(transcribe, clips[:middle]),
        *isolate_failures(transcribe, clips[middle:]),
    ]
