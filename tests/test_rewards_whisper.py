"""Real whisper-tiny on real speech: Piper's LJ Speech voice, stored as Mimi codes."""

import asyncio
import io
import json
import threading
import weakref
from functools import partial
from pathlib import Path
from statistics import mode

import numpy as np
import pytest
import soundfile
import soxr
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from runtime.audio import Audio
from runtime.batching import Batcher
from runtime.families.codec import load_mimi
from runtime.rewards.base import Sample
from runtime.rewards.settings import WhisperSettings
from runtime.rewards.speech import whisper as whisper_module
from runtime.rewards.speech.asr import AsrReward, isolate_failures
from runtime.rewards.speech.waveform import RATE, Speech, split_at_pauses
from runtime.rewards.speech.whisper import Whisper
from tests.test_batching import assert_released

pytestmark = pytest.mark.slow

TINY = "openai/whisper-tiny"
RECIPE = Path(__file__).parents[1] / "antiphon" / "recipes" / "speech"
FAST = "She said that it would be better if we all went to the house in the morning."
CODES = {
    "you": """
        613 2012 41 165 1471 292 579 262 1269 1899 1583 679 1480 1840 1164 987 1164 1687 1583 811
        1823 1251 458 838 1689 1195 789 430 631 879 1256 1256 1957 858 1934 394 576 1752 1245 1016
        577 2025 1081 896 2000 300 1608 449 1846 1375 1376 896 16 1481 183 583 1846 956 671 1489
        1866 1873 1752 1300
    """,
    "thanks": """
        799 285 1215 1492 294 1823 729 1608 194 2041 1146 1479 259 1507 1164 601 194 1446 1115 678
        1995 1663 728 1207 1366 1511 1534 175 1685 673 952 1383 786 1354 1840 537 1540 520 1740 903
        70 1003 1914 1807 625 1614 857 688 1957 617 448 1287 819 1589 515 1427 1307 1540 919 2012
        279 1739 1524 169 1793 1400 1288 741 1714 1942 2010 1177
    """,
    "number": """
        108 283 1698 1627 1920 267 127 1693 1494 1832 520 2016 1547 267 1993 1639 65 1102 1096 342
        747 1298 1792 677 1010 172 275 1684 1975 388 1700 747 1085 1574 627 524 1076 1304 1811 1129
        659 1574 2005 87 626 997 1260 53 659 889 740 258 573 1416 33 749 1192 1808 1112 1990 1068
        1062 1523 749 1410 1395 1826 1843 1330 1232 1627 1651 471 70 829 978 1128 156 1658 1871 1721
        1378 1445 421 9 1167 1265 811 1192 455 790 1681 1629 541 980 359 1192 19 1936 1903 342 1264
        1055 812 1457 54 13 839 1837 699 1652 944 845 781 1091 526 323 1224 1520 1996 1421 504 1458
        342 76 732 1145 183 551 154 1519 743 430 1555 1090 896 499 895 986 1797 298 147 1758 172
        1473 1987 612 353 1149 1335 121 1684 1358 726 615 1969 287 1118 779 510 1602 1267 1057 175
        133 606 313 478 205 90 180 1695 1641 1726 845 737 797 832 1722 744 1532 1520 1978 1744 1793
        1039 742 1323 1538 1147 326 776
    """,
    "fast": """
        61 1724 291 1147 1330 1163 1018 327 795 1950 1096 742 682 14 313 1401 144 1455 211 105 1359
        686 313 434 1361 1613 1483 2025 1564 1535 122 1937 237 312 328 1423 586 341 1370 229 1051
        1920 745 762 1871 267 1802 356 1051 896 243 1244 835 752 396 103 1545 2 73 727 1956 421 1786
        76 362 1005 89 346 510 1991 668 1742 362 830 881 526 140 885 1522 497 1403 1879 1699 1713
        1162 267 1590 1192 1655 1390 1778 343 764 676 1928 72 1405 839 1050 1235 160 940 487 1701
        1475 757 1801 281 1359 801 1265 1871 345 892 1918 214 1909 384 412 1629 1774 1742 1299 359
        1294 1157 370 714 455 1462 554 1307 566 835 608 1938 1996 737 1037 1101 1190 802 1649 1970
        2030 1611 772 130 1334 695 684 1172 1066 602 1408 197 1702 1127 1054 1460 704 1453 1545 912
        534 204 1983 1587 1848 695 1860 1456 540 1028 1148 158 1340 1837 114 1068 626 1990 112 1033
        1147 1458 31 809 507 1620 1529 741 1644 646 1817 433 889 1393 1864 759 690 450 1666 1692
        2020 2045 154 431 851 2026 182 343 334 1164 25 550 1772 1046 1047 475 441 1859 1245 1061
        1565 1072 337 1174 1837 781 1285 156
    """,
}


@pytest.fixture(scope="module")
def mimi():
    return load_mimi("kyutai/mimi", "cpu")


@pytest.fixture(scope="module")
def clips(mimi):
    codes = [np.array(text.split(), np.int32).reshape(-1, 8) for text in CODES.values()]
    waveforms = [soxr.resample(waveform, mimi.rate, RATE) for waveform in mimi.decode(codes)]
    return dict(zip(CODES, waveforms, strict=True))


@pytest.fixture(scope="module")
def reward():
    return WhisperSettings(model=TINY).build("cpu", deterministic=False)


def sample(text, waveform, rate=RATE, **row):
    return Sample(text, audio=Audio.from_waveform(waveform, rate), row=row)


async def test_speech_is_rewarded_by_its_error_rate(reward, clips):
    said = [
        ("I have twenty-five apples.", "number"),
        ("I have twenty-five pears.", "number"),
        ("Thank you.", "thanks"),
        ("you", "you"),
        (FAST, "fast"),
    ]
    scores = await reward.score([sample(text, clips[name]) for text, name in said])
    assert [score.reward for score in scores[:4]] == [1, 0.75, 1, 1]
    assert "25" in scores[0].details["transcript"]
    assert scores[4].details["transcript"].endswith("in the morning.")


def test_transcripts_equal_those_of_stock_generate(clips, monkeypatch):
    monkeypatch.setattr(whisper_module, "_fastest_dtype", lambda device: torch.float32)
    batch = [
        Speech(clips["thanks"], "en"),
        Speech(clips["fast"], "en"),
        Speech(clips["number"], "de"),
    ]
    processor = WhisperProcessor.from_pretrained(TINY)
    stock = WhisperForConditionalGeneration.from_pretrained(TINY)
    inputs = processor([c.waveform for c in batch], sampling_rate=RATE, return_tensors="pt")
    tokens = stock.generate(**inputs, language=[c.language for c in batch], max_new_tokens=60)
    expected = [text.strip() for text in processor.batch_decode(tokens, skip_special_tokens=True)]
    assert Whisper(TINY, "cpu", batch_size=4).transcribe(batch) == expected


@pytest.mark.parametrize("text", ["you", "Thank you."])
async def test_what_holds_no_voice_gets_the_lowest_reward(reward, mimi, text):
    rng = np.random.default_rng(0)
    time = np.arange(2 * RATE) / RATE
    noise, pulse = rng.normal(0, 0.1, len(time)), np.sin(20 * time) > 0
    hum = 0.2 * np.sin(2 * np.pi * 150 * time)
    sounds = [noise[:0], noise[:9], 0 * noise, 0 * noise + 0.5, noise / 1000, noise, noise * pulse]
    sounds += [noise.cumsum() / 50, hum, hum * pulse, hum + noise / 3, noise * np.nan]
    group = [sample(text, sound) for sound in sounds]
    stuck = np.tile(rng.integers(2048, size=(3, 1, 8), dtype=np.int32), (1, 12, 1))
    group += [sample(text, waveform, mimi.rate) for waveform in mimi.decode(stuck)]
    group += [Sample(text, audio=Audio(b"not a WAV")), Sample(text)]
    for score in await reward.score(group):
        assert (score.reward, score.failure) == (0, None)
        assert score.details["errors"] == score.details["units"] == len(text.split())


async def test_quiet_noisy_or_differently_recorded_speech_passes(reward, clips):
    speech = clips["thanks"]
    noise = np.random.default_rng(0).normal(0, speech.std() / 4, len(speech))
    stereo = io.BytesIO()
    channels = np.stack([soxr.resample(speech, RATE, 44_100)] * 2, axis=1)
    soundfile.write(stereo, channels, 44_100, format="FLAC")
    group = [
        sample("Thank you.", speech / 30),
        sample("Thank you.", speech + noise),
        sample("Thank you.", soxr.resample(speech, RATE, 8000), 8000),
        Sample("Thank you.", audio=Audio(stereo.getvalue())),
    ]
    assert [score.reward for score in await reward.score(group)] == [1] * 4


async def test_all_of_a_long_clip_counts_and_its_silence_says_nothing(reward, clips):
    long = np.concatenate([clips["number"], np.zeros(65 * RATE, np.float32), clips["fast"]])
    whole, start = await reward.score(
        [sample(f"I have 25 apples. {FAST}", long), sample("I have 25 apples.", long)]
    )
    assert whole.reward > 0.85
    assert "apples" in whole.details["transcript"]
    assert start.reward == 0


def test_long_speech_is_cut_in_its_pauses_and_nothing_is_lost(clips):
    speech = np.tile(np.concatenate([clips["fast"], np.zeros(RATE // 4, np.float32)]), 30)
    pieces = split_at_pauses(speech, 30 * RATE)
    np.testing.assert_array_equal(np.concatenate(pieces), speech)
    assert all(4 * RATE < len(piece) <= 30 * RATE for piece in pieces)
    assert all(np.abs(piece[-400:]).max() < 0.01 for piece in pieces)


async def test_a_clip_that_the_model_fails_on_fails_alone(reward, clips):
    good, bad = (
        sample("Thank you.", clips["thanks"]),
        sample("多謝", clips["thanks"], language="yue"),
    )
    scores = await reward.score([good, bad])
    assert [score.reward for score in scores] == [1, None]
    assert "does not know the language 'yue'" in scores[1].failure


async def test_the_demo_words_are_heard_in_a_short_window(mimi):
    rows = [json.loads(line) for line in (RECIPE / "codes.jsonl").read_text().splitlines()]
    prompts = sorted({row["prompt"] for row in rows})[::5]

    def true_codes(prompt):
        """Most rows of a word hold that word, so the commonest first and last frames are its."""
        first, second = prompt.split()
        start = mode(tuple(r["codes"][0]) for r in rows if r["prompt"].startswith(first))
        end = mode(tuple(r["codes"][-1]) for r in rows if r["prompt"].endswith(second))
        return next(
            np.array(row["codes"], np.int32)
            for row in rows
            if (tuple(row["codes"][0]), tuple(row["codes"][-1])) == (start, end)
        )

    waveforms = mimi.decode([true_codes(prompt) for prompt in prompts])
    reward = WhisperSettings(model=TINY, window=6).build("cpu", deterministic=True)
    scores = await reward.score(list(map(partial(sample, rate=mimi.rate), prompts, waveforms)))
    assert np.mean([score.reward for score in scores]) > 0.9


def test_a_transcript_that_never_ends_is_bounded_by_the_clips_duration(clips):
    whisper = Whisper(TINY, "cpu", batch_size=2, window=3)
    whisper._banned[whisper._end] = True
    whisper._looks_voiceless = lambda states: [False] * len(states)
    short, long = whisper.transcribe([Speech(clips[name], "en") for name in ("you", "fast")])
    assert 0 < len(short.split()) <= 23 < len(long.split()) <= 50


async def test_random_weights_transcribe_even_noise():
    settings = WhisperSettings(model=TINY, random_weights=True, forced_tokens=5, window=1)
    noise = np.random.default_rng(0).normal(0, 0.1, RATE)
    [score] = await settings.build("cpu", False).score([sample("hello", noise)])
    assert score.details["transcript"]
    assert "fault" not in score.details


@pytest.mark.parametrize("ending", ["success", "failure", "timeout", "cancellation"])
async def test_media_is_released(clips, ending):
    busy, gate, references = threading.Event(), threading.Event(), []

    def transcribe(batch):
        references.extend(weakref.ref(clip.waveform) for clip in batch)
        busy.set()
        assert gate.wait(30)
        if ending == "failure":
            raise MemoryError("full")
        return ["you"] * len(batch)

    batcher = Batcher(partial(isolate_failures, transcribe), 4)
    reward = AsrReward(batcher, "en", timeout=0.05 if ending == "timeout" else 30)
    group = [sample("you", clips["you"])]
    references.append(weakref.ref(group[0].audio))
    task = asyncio.create_task(reward.score(group))
    await asyncio.to_thread(busy.wait)
    if ending == "cancellation":
        task.cancel()
    elif ending == "timeout":
        assert "within 0.05 s" in (await task)[0].failure
    else:
        gate.set()
        assert (await task)[0].failure == ("MemoryError: full" if ending == "failure" else None)
    gate.set()
    del group, task
    await assert_released(references)
