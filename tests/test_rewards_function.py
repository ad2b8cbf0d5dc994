import asyncio
import contextlib
import contextvars
import subprocess
import sys
import threading
import time
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from runtime import user_calls
from runtime.audio import Audio
from runtime.errors import SettingsError
from runtime.rewards.base import Sample
from runtime.rewards.function import FunctionReward
from runtime.rewards.settings import PythonSettings
from runtime.user_calls import call_apart
from tests.test_batching import assert_released


def act(sample):
    return sample.row["action"]()


async def act_async(sample):
    await asyncio.sleep(0)
    return act(sample)


def samples(*actions):
    return [Sample("", audio=Audio(b""), row={"action": action}) for action in actions]


@pytest.mark.parametrize("function", [act, act_async])
async def test_only_a_finite_number_is_a_reward_and_audio_is_released(function):
    expected = {
        lambda: 0: (0.0, None),
        lambda: np.float32(-1.5): (-1.5, None),
        lambda: True: (1.0, None),
        lambda: None: (None, "returned None"),
        lambda: float("nan"): (None, "returned nan"),
        lambda: "1": (None, "returned '1'"),
        lambda: 1 / 0: (None, "raised ZeroDivisionError"),
        sys.exit: (None, "raised SystemExit"),
    }
    group = samples(*expected)
    references = [weakref.ref(sample.audio) for sample in group]
    reward = FunctionReward(function, timeout=30, calls=2)
    for score, (value, reason) in zip(await reward.score(group), expected.values(), strict=True):
        assert score.reward == value
        assert reason in score.failure if reason else score.failure is None
    del group
    await assert_released(references)


async def test_calls_overlap_up_to_the_bound():
    barrier, slots = threading.Barrier(3), threading.Semaphore(3)

    def meet():
        assert slots.acquire(blocking=False)
        barrier.wait(30)
        slots.release()
        return 1

    scores = await FunctionReward(act, timeout=30, calls=3).score(samples(*[meet] * 9))
    assert [score.reward for score in scores] == [1] * 9


@pytest.mark.parametrize("function", [act, act_async])
async def test_a_blocking_call_times_out_and_leaves_the_event_loop_free(function):
    gate = threading.Event()
    [score] = await FunctionReward(function, timeout=0.05, calls=1).score(samples(gate.wait))
    gate.set()
    assert score.reward is None
    assert "within 0.05 s" in score.failure


@pytest.mark.parametrize("function", [act, act_async])
async def test_a_call_that_spins_on_after_it_was_given_up_is_ended(function, monkeypatch):
    monkeypatch.setattr(user_calls, "_WATCH_SECONDS", 0.01)
    started, ended = threading.Event(), threading.Event()

    def spin():
        try:
            while True:
                with contextlib.suppress(Exception):
                    started.set()
        finally:
            ended.set()

    call = asyncio.create_task(call_apart(function, *samples(spin), own_loop=function is act_async))
    await asyncio.to_thread(started.wait)
    call.cancel()
    assert await asyncio.to_thread(ended.wait, 60)


async def test_a_call_that_only_waits_after_it_was_given_up_is_left_to_finish(monkeypatch):
    looks, (started, gate, finished) = threading.Semaphore(0), (threading.Event() for _ in range(3))
    clock = SimpleNamespace(**vars(time) | {"sleep": lambda _: looks.release() or time.sleep(0.01)})
    monkeypatch.setattr(user_calls, "time", clock)

    def block(_):
        started.set()
        gate.wait()
        finished.set()

    call = asyncio.create_task(call_apart(block, None))
    await asyncio.to_thread(started.wait)
    call.cancel()
    for _ in range(3):
        await asyncio.to_thread(looks.acquire)
    gate.set()
    assert await asyncio.to_thread(finished.wait, 60)


async def test_cancelling_a_group_cancels_its_async_calls_and_releases_audio():
    started = threading.Event()

    async def hang(sample):
        started.set()
        await asyncio.sleep(3600)

    group = samples(None, None)
    references = [weakref.ref(sample.audio) for sample in group]
    reward = FunctionReward(hang, timeout=3600, calls=1)
    task = asyncio.create_task(reward.score(group))
    await asyncio.to_thread(started.wait)
    task.cancel()
    del group, task
    await assert_released(references)


def test_a_function_that_never_returns_lets_the_process_exit():
    code = """
import asyncio, time
from runtime.rewards.function import FunctionReward
print(asyncio.run(FunctionReward(time.sleep, timeout=0.05, calls=1).score([3600])))
"""
    assert "did not return" in subprocess.check_output(
        [sys.executable, "-c", code], text=True, timeout=60
    )


async def test_a_function_comes_from_a_file_with_its_neighbours_or_from_a_module(tmp_path):
    (tmp_path / "reward_neighbour.py").write_text("SCALE = 2")
    (tmp_path / "math.py").write_text(
        "from reward_neighbour import SCALE\ndef size(s): return SCALE * len(s.completion)"
    )
    sample = Sample("", "abc", row={"action": lambda: 6})
    for reference in (f"{tmp_path}/math.py:size", f"{__name__}:act_async"):
        [score] = await PythonSettings(function=reference).build("cpu", False).score([sample])
        assert score.reward == 6


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        ("nowhere.py:f", "FileNotFoundError"),
        ("no_such_module:f", "ModuleNotFoundError"),
        ("math:missing", "no attribute 'missing'"),
        ("math:pi", "not a callable"),
        ("math:pow", "must take .sample."),
    ],
)
def test_a_function_that_cannot_work_is_refused_up_front(reference, message):
    with pytest.raises(SettingsError, match=message):
        PythonSettings(function=reference).check()


async def test_no_call_finds_anothers_context_nor_an_agent_its_thread():
    variable, local = contextvars.ContextVar("key"), threading.local()

    def remember(key):
        found = variable.get(None), getattr(local, "key", None)
        variable.set(key)
        local.key = key
        return found

    for key in range(1, 9):
        assert (await call_apart(remember, key))[0] is None
        assert await call_apart(remember, key, own_loop=True) == (None, None)
