import subprocess
import sys

import pytest
from pydantic import TypeAdapter, ValidationError

from runtime.errors import DataError, RewardError
from runtime.rewards.base import Sample
from runtime.rewards.combine import combine
from runtime.rewards.settings import ExactMatchSettings, RewardSettings, WhisperSettings
from runtime.rewards.speech.error_rate import Script
from runtime.rewards.speech.languages import LANGUAGES
from runtime.trajectory import Score

parse = TypeAdapter(RewardSettings).validate_python


@pytest.mark.parametrize(
    ("language", "text", "transcript", "errors", "units"),
    [
        ("en", "I have twenty-five apples.", "i have 25 apples", 0, 4),
        ("en", "It’s the colour (grey).", "It is the color gray", 0, 5),
        ("en", "<|emotion:joy|> Hello [short pause] there", "hello there", 0, 2),
        ("en", "one cat", "one cat cat cat cat", 3, 2),
        ("en", "say 你好 now", "say 你 now", 1, 4),
        ("de", "Fünfundzwanzig Äpfel", "25 Äpfel.", 0, 2),
        ("fr", "vingt-cinq pommes", "25 pommes", 0, 2),
        ("hi", "काम", "कम", 1, 1),
        ("hi", "पाँच किताबें।", "5 किताबें", 0, 2),
        ("hi", "१२ और 1,000", "12 और 1000", 0, 4),
        ("mr", "काम", "कम", 1, 1),
        ("zh", "你好世界", "你好世间", 1, 4),
        ("zh-TW", "我有二十五個蘋果。", "我有25个苹果", 0, 6),
        ("zh", "我用 machine learning 写", "我用machine burning写", 1, 5),
        ("ja", "がっこう", "かっこう", 1, 4),
        ("ko", "안녕 하세요", "안녕하세요", 0, 5),
        ("th", "ดี มาก", "ดมาก", 1, 4),
    ],
)
def test_errors_are_counted_in_the_units_of_the_language(language, text, transcript, errors, units):
    score = Script.of_row(text, {"language": language}, "en").score(transcript)
    assert (score.details["errors"], score.details["units"]) == (errors, units)
    assert score.details["error_rate"] == errors / units
    assert score.reward == max(0, 1 - errors / units)


def test_every_language_scores_a_perfect_and_an_empty_transcript():
    for language in LANGUAGES:
        script = Script.of_row("Radio 12, 3.05 ५ 1,000!", {}, language)
        assert (script.score(script.text).reward, script.score("").reward) == (1, 0), language
        with pytest.raises(DataError, match="nothing to say"):
            Script.of_row("...", {}, language)


@pytest.mark.parametrize(
    ("prompt", "row", "message"),
    [
        ("...", {}, "nothing to say"),
        ("Hmm, uh", {}, "nothing to say"),
        ("[a long pause]", {}, "nothing to say"),
        ("。", {"language": "zh"}, "nothing to say"),
        ("hello", {"language": "klingon"}, "unknown language 'klingon'"),
        ([{"role": "user", "content": "hello"}], {}, "not a chat"),
    ],
)
def test_rows_that_cannot_be_scored_are_refused(prompt, row, message):
    with pytest.raises(DataError, match=message):
        WhisperSettings().check_row(prompt, row)


async def test_exact_match_wants_the_whole_finished_answer():
    settings = ExactMatchSettings()
    cases = [(" 0\n", False), ("0", True), ("0 apples", False), (None, False)]
    samples = [Sample("?", text, row={"answer": 0}, truncated=cut) for text, cut in cases]
    scores = await settings.build("cpu", False).score([*samples, Sample("?", "0")])
    assert [score.reward for score in scores] == [1, 0, 0, 0, None]
    with pytest.raises(DataError, match="'answer'"):
        settings.check_row("?", {"solution": "0"})


def test_parts_are_weighted_and_logged_and_one_failure_fails_the_sample():
    settings = [
        parse({"kind": "whisper", "weight": 2}),
        parse({"kind": "python", "function": "mine.py:length", "weight": -0.5}),
    ]
    heard = Score(0.5, details={"errors": 1})
    good, failed = combine(settings, [[heard, heard], [Score(4.0), Score(None, "no luck")]])
    assert good == Score(
        -1.0, None, {"whisper/reward": 0.5, "whisper/errors": 1, "length/reward": 4.0}
    )
    assert failed == Score(None, "length: no luck", {"whisper/reward": 0.5, "whisper/errors": 1})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"kind": "whisper", "modle": "x"}, "did you mean 'model'"),
        ({"kind": "whisper", "language": "xx"}, "unknown language"),
        ({"kind": "python", "function": "mine.py"}, "function"),
    ],
)
def test_bad_settings_are_refused(given, message):
    with pytest.raises(ValidationError, match=message):
        parse(given)


def test_a_model_that_is_not_whisper_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(RewardError, match="llama"):
        WhisperSettings(model=str(tmp_path)).check()


def test_settings_import_no_model_library():
    code = "import sys, runtime.rewards.settings; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "runtime.rewards.settings" in modules
    assert not {"torch", "transformers"} & set(modules)


def test_only_tags_are_unspoken():
    assert Script("if x < 3 and y > 5 stop", "en").score("if x 5 stop").reward < 0.6
    assert Script("well <|pause|> yes [laughs]", "en").score("Well, yes.").reward == 1
    for prompt in ("［笑］", "＜你好＞", "［hello world］"):
        with pytest.raises(DataError, match="nothing to say"):
            Script.of_row(prompt, {}, "zh")
