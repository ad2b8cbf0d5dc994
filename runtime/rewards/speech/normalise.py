"""Reduces a text to the units that are spoken, so that spelling conventions are not errors."""

import unicodedata
from collections.abc import Callable
from functools import cache, partial

import regex
from opencc import OpenCC
from text_to_num import alpha2digit  # type: ignore[import-untyped]
from whisper_normalizer import indic, international
from whisper_normalizer.basic import BasicTextNormalizer
from whisper_normalizer.english import EnglishTextNormalizer

Normaliser = Callable[[str], str]

_BY_CHARACTER = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
CHARACTER = regex.compile(rf"(?=\p{{L}})[{_BY_CHARACTER}]")
"""A letter of a script that is counted by the character."""
_UNIT = regex.compile(rf"[{_BY_CHARACTER}]\p{{M}}*|[^\s{_BY_CHARACTER}]+")
_SPOKEN = regex.compile(r"[\p{L}\p{N}]")
_NUMBER = regex.compile(r"\d+(?:(?:,\d\d)*,\d{3}(?!\d))*")
_INVISIBLE = regex.compile(r"\p{Cf}")
_TAG = regex.compile(r"\[[^\]]*\]|<(?![\s\d=])[^<>]*(?<!\s)>")
# The library deletes all that is in parentheses or between < and >, which a speaker reads out.
_PLAIN = str.maketrans("()[]<>’", "      '")

# By default it would also delete combining marks, which are the vowels of Indic scripts.
_basic: Normaliser = BasicTextNormalizer(preserve_marks=True)

_COMPLETE = {
    "ar": international.ArabicTextNormalizer,
    "en": EnglishTextNormalizer,
    "es": international.SpanishTextNormalizer,
    "fr": international.FrenchTextNormalizer,
    "ru": international.RussianTextNormalizer,
}
_INDIC = {
    "bn": indic.BengaliNormalizer,
    "gu": indic.GujaratiNormalizer,
    "hi": indic.HindiNormalizer,
    "kn": indic.KannadaNormalizer,
    "ml": indic.MalayalamNormalizer,
    "pa": indic.PunjabiNormalizer,
    "ta": indic.TamilNormalizer,
    "te": indic.TeluguNormalizer,
}


def without_tags(text: str) -> str:
    """Removes such as [laughs] and <|pause|>, also in their full-width forms."""
    return _TAG.sub(" ", _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)))


def spoken_units(text: str, language: str) -> list[str]:
    """Characters for CJK and for scripts written without spaces; words for everything else."""
    text = without_tags(text).translate(_PLAIN)
    for step in _steps(language):
        text = step(text)
    units = _UNIT.findall(unicodedata.normalize("NFC", text))
    return [unit for unit in units if _SPOKEN.search(unit)]


@cache
def _steps(language: str) -> list[Normaliser]:
    if language in _COMPLETE:
        return [_COMPLETE[language]()]
    if language in _INDIC:
        return [_plain_numbers, _basic, _word_by_word(_INDIC[language]()), _basic]
    if language in ("de", "it", "nl", "pt"):
        return [partial(alpha2digit, lang=language, threshold=0), _basic]
    han_numerals = _word_by_word(international.ChineseTextNormalizer())
    if language in ("zh", "yue"):
        # Recognisers choose between traditional and simplified characters at will.
        return [OpenCC("t2s").convert, _plain_numbers, _basic, han_numerals]
    if language == "ja":
        return [_plain_numbers, _basic, han_numerals]
    return [_plain_numbers, _basic]


def _plain_numbers(text: str) -> str:
    """Writes digits of any script, grouped or not, as one ASCII number."""
    return _NUMBER.sub(lambda number: str(int(number[0].replace(",", ""))), text)


def _word_by_word(normalise: Normaliser) -> Normaliser:
    """Given a whole text, the Chinese one joins Latin words and the Indic ones mix up numbers."""
    return lambda text: " ".join(map(normalise, text.split()))
