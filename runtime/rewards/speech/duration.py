"""Rewards speech of the right length. A recogniser alone likes it best when it is slow."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from runtime.audio import InvalidAudioError
from runtime.errors import DataError
from runtime.rewards.base import Sample
from runtime.rewards.speech.normalise import CHARACTER, without_tags
from runtime.trajectory import Row, Score

# A character of Chinese, say, is a syllable, which takes about as long as three letters.
_LETTERS_A_SYLLABLE = 3


@dataclass(frozen=True)
class DurationReward:
    letters_per_second: float
    tolerance: float

    async def score(self, samples: Sequence[Sample]) -> list[Score]:
        return list(map(self._score, samples))

    def wanted_seconds(self, prompt: object, row: Row) -> float:
        if (given := row.get("seconds")) not in (None, ""):
            with suppress(ValueError, TypeError):
                if 0 < (seconds := float(str(given))) < math.inf:
                    return seconds
            raise DataError(f"`seconds` must be a positive number, such as 2.5, not {given!r}")
        text = row.get("says") or prompt
        if not isinstance(text, str) or not (text := without_tags(text).strip()):
            raise DataError("the duration reward needs `seconds`, or a text to say")
        letters = len(text) + (_LETTERS_A_SYLLABLE - 1) * len(CHARACTER.findall(text))
        return letters / self.letters_per_second

    def _score(self, sample: Sample) -> Score:
        try:
            wanted = self.wanted_seconds(sample.prompt, sample.row)
            seconds = sample.audio.seconds if sample.audio else 0.0
        except DataError as error:
            return Score(None, str(error))
        except InvalidAudioError:
            seconds = 0.0
        likeness = min(seconds, wanted) / max(seconds, wanted)
        return Score(min(1.0, likeness * (1 + self.tolerance)), details={"seconds": seconds})
