"""What a row asks to be said, and how far a transcript is from it."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import jiwer

from runtime.errors import DataError
from runtime.rewards.speech.languages import language_code
from runtime.rewards.speech.normalise import CHARACTER, spoken_units, without_tags
from runtime.trajectory import Row, Score


@dataclass(frozen=True)
class Script:
    """A text that has something to say, and its language."""

    text: str
    language: str

    @classmethod
    def of_row(cls, prompt: object, row: Row, default_language: str) -> Self:
        """A row's `says` takes the prompt's place: a video's prompt describes the scene too."""
        if not isinstance(prompt := row.get("says") or prompt, str):
            raise DataError("a speech reward needs a prompt that is the text to say, not a chat")
        language = language_code(row.get("language") or default_language)
        if not _says_something(prompt, language):
            raise DataError(f"the prompt {prompt[:40]!r} has nothing to say aloud")
        return cls(prompt, language)

    def score(self, transcript: str, fault: str | None = None) -> Score:
        """`fault` says why the audio was not worth transcribing."""
        wanted = spoken_units(self.text, self.language)
        heard = spoken_units(transcript, self.language)
        edits = jiwer.process_words(" ".join(wanted), " ".join(heard))
        errors = edits.substitutions + edits.deletions + edits.insertions
        rate = errors / len(wanted)
        details: dict[str, float | str] = {
            "error_rate": rate,
            "errors": errors,
            "units": len(wanted),
            "transcript": transcript,
            "language": self.language,
        }
        if fault:
            details["fault"] = fault
        return Score(1.0 - min(rate, 1.0), details=details)


def _says_something(text: str, language: str) -> bool:
    """Normalising is slow and data files are long, so one spoken word settles it where it can."""
    text = without_tags(text)
    return bool(CHARACTER.search(text)) or any(_is_spoken(w, language) for w in text.split())


@lru_cache(maxsize=1 << 17)
def _is_spoken(word: str, language: str) -> bool:
    return bool(spoken_units(word, language))
