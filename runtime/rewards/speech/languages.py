"""The languages that a row may ask for."""

from runtime.errors import DataError

_CODES = """
    af am ar as az ba be bg bn bo br bs ca cs cy da de el en es et eu fa fi fo fr gl gu ha haw
    he hi hr ht hu hy id is it ja jw ka kk km kn ko la lb ln lo lt lv mg mi mk ml mn mr ms mt my
    ne nl nn no oc pa pl ps pt ro ru sa sd si sk sl sn so sq sr su sv sw ta te tg th tk tl tr tt
    uk ur uz vi yi yo yue zh
"""
LANGUAGES = frozenset(_CODES.split())


def language_code(given: object) -> str:
    """Returns Whisper's code for a tag such as "en", "EN" or "zh-CN"."""
    code = str(given).strip().lower().replace("_", "-").partition("-")[0]
    if code not in LANGUAGES:
        raise DataError(f"unknown language {given!r}; use a code such as en, zh, hi or de")
    return code
