"""Recipes for whole runs of a tiny text model, and readers of what they leave."""

import json
import signal
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import psutil

REWARDS = Path(__file__).with_name("rewards.py")


def write_recipe(folder, model, prompts=8, reward="low_words", **sections):
    rows = [
        {"prompt": f"w{4 + i % 20} w{4 + i // 20}", "index": i, "folder": str(folder)}
        for i in range(prompts)
    ]
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = {
        "output": str(folder / "run"),
        "steps": 3,
        "model": {"path": str(model)},
        "data": {"train": "train.jsonl"},
        "rollout": {"prompts": 2, "group": 4, "max_length": 6},
        "train": {"lr": 0.01},
        "rewards": [{"kind": "python", "function": f"{REWARDS}:{reward}"}],
    }
    for key, value in sections.items():
        recipe[key] = recipe.get(key, {}) | value if isinstance(value, dict) else value
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return folder / "recipe.yaml"


def lines(run, name):
    file = run / f"{name}.jsonl"
    return list(map(json.loads, file.read_text().split("\n")[:-1])) if file.exists() else []


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)
    return result


@contextmanager
def command(*arguments, **options):
    """Runs `antiphon` in a process group of its own, as a shell would."""
    line = [sys.executable, "-m", "antiphon", *map(str, arguments)]
    # If the tests were started in the background, Ctrl-C would be inherited as ignored.
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    process = psutil.Popen(line, start_new_session=True, preexec_fn=listen, **options)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in [*process.children(recursive=True), process]:
                member.kill()


def alive(processes):
    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))
