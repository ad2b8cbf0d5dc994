"""Times each command, engine and reward on a small input, and on one that is ten times larger.

python benchmarks/widths.py steps
python benchmarks/widths.py recipes
python benchmarks/widths.py rewards
python benchmarks/widths.py commands

The models are small, so that what does not scale shows. A ratio well over ten is a fault.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import scorers
import workloads
from step_time import show, time_run

from antiphon.recipes import find_recipe
from runtime.audio import Audio
from runtime.pictures import Image
from runtime.recipe import load_recipe

Timings = Iterator[tuple[str, float]]
SMALL = {"vocab_size": 4096, "hidden_size": 128, "intermediate_size": 384, "head_dim": 32}
SMALL |= {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
ROLLOUT = {"prompts": 5, "group": 6, "max_length": 40, "ignore_stop": True}
# Built-in recipes, with nothing to do but steps.
BUILT_IN = {
    "speech": ("sft.steps=150", "rollout.prompts=2"),
    "image": ("rollout.prompts=3",),
    "video": ("rollout.prompts=1",),
    "agent": ("sft.steps=150", "rollout.prompts=3"),
}


def text_recipe(folder: Path, prompt_tokens: int = 50, **backbone: int) -> dict[str, Any]:
    folder.mkdir()
    recipe = workloads.text(folder, SMALL | backbone, prompt_tokens)
    return recipe | {"rollout": ROLLOUT, "output": str(folder / "run")}


def write(folder: Path, recipe: dict[str, Any]) -> Path:
    (file := folder / "recipe.yaml").write_text(json.dumps(recipe))
    return file


def write_rows(file: Path, row: dict[str, Any], count: int) -> Path:
    file.write_text((json.dumps(row) + "\n") * count)
    return file


def seconds_of(*arguments: object) -> float:
    began = time.monotonic()
    command = [sys.executable, "-m", "antiphon", *map(str, arguments)]
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began


def step(folder: Path, recipe: dict[str, Any], *overrides: str) -> float:
    write(folder, recipe)
    endless = ["steps=1000000", "checkpoint.every=1000000", f"output={folder / 'run'}"]
    return time_run(folder, [*endless, *overrides], timed=3)["seconds"]


def steps(root: Path) -> Timings:
    yield "text", step(root / "text", text_recipe(root / "text"))
    for key in ("prompts", "group", "max_length"):
        wider = f"rollout.{key}={10 * ROLLOUT[key]}"
        yield f"text {wider}", step(root / key, text_recipe(root / key), wider)
    yield "text, prompts of 500 tokens", step(root / "long", text_recipe(root / "long", 500))
    yield "text, 10 replicas", step(root / "ten", text_recipe(root / "ten"), "engine.replicas=10")


def recipes(root: Path) -> Timings:
    for name, overrides in BUILT_IN.items():
        settings = load_recipe(find_recipe(name), [*overrides, "data.eval=null"])
        for prompts in (settings.rollout.prompts, 10 * settings.rollout.prompts):
            (folder := root / f"{name}{prompts}").mkdir()
            wider = f"rollout.prompts={prompts}"
            yield f"{name} {wider}", step(folder, settings.model_dump(mode="json"), wider)


def rewards(root: Path) -> Timings:
    """Through `antiphon score`."""
    recipe = text_recipe(folder := root / "text")
    at = np.arange(48_000, dtype=np.float32) / 24_000
    voice = np.sin(2 * np.pi * (120 + 40 * at) * at) * np.sin(np.pi * 3 * at) ** 2
    (folder / "clip.wav").write_bytes(Audio.from_waveform(voice, 24_000).data)
    noise = np.random.default_rng(0).integers(0, 256, (512, 512, 3), np.uint8)
    (folder / "image.png").write_bytes(Image.from_pixels(noise).data)
    row = {"prompt": "one half", "completion": r"\boxed{0.5}", "answer": "1/2"}
    spoken, url = row | {"audio": "clip.wav", "reference_audio": "clip.wav"}, scorers.serve()
    speaker = scorers.write_speaker_model(folder / "speaker")
    clip = workloads.write_clip(folder / "clip", scorers.SMALL_CLIP)
    whisper = {"kind": "whisper", "model": "openai/whisper-tiny", "random_weights": True}
    for reward, given, rows in (
        ({"kind": "exact_match"}, row, 20_000),
        (*recipe["rewards"], row, 20_000),
        ({"kind": "math"}, row, 1000),
        ({"kind": "http", "url": url}, row, 20_000),
        ({"kind": "duration"}, spoken, 1000),
        (whisper | {"window": 6}, spoken, 64),
        ({"kind": "qwen3_asr", "url": url}, spoken, 300),
        ({"kind": "speaker", "model": speaker}, spoken, 100),
        ({"kind": "pickscore", "model": clip}, row | {"image": "image.png"}, 100),
    ):
        file = write(folder, recipe | {"rewards": [reward]})
        for count in (rows, 10 * rows):
            data = write_rows(folder / "rows.jsonl", given, count)
            yield f"{reward['kind']}, {count} rows", seconds_of("score", file, data)


def commands(root: Path) -> Timings:
    for scale in (1, 10):
        folder = root / str(scale)
        file = write(folder, text_recipe(folder, num_hidden_layers=3 * scale))
        row = {"prompt": "w7 " * 50}
        data = write_rows(folder / "many.jsonl", row, rows := 50_000 * scale)
        yield f"check, {rows} rows", seconds_of("check", file, f"data.train={data}")
        yield f"train, a step of {3 * scale} layers", seconds_of("train", file, "steps=1")
        run = folder / "run"
        yield f"export, {3 * scale} layers", seconds_of("export", run, folder / "export")
        data = write_rows(folder / "held-out.jsonl", row, rows := 100 * scale)
        yield f"eval, {rows} rows", seconds_of("eval", root / "1/run", f"data.eval={data}")


def main() -> None:
    parts = {part.__name__: part for part in (steps, recipes, rewards, commands)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=parts)
    with tempfile.TemporaryDirectory() as root:
        for name, seconds in parts[parser.parse_args().what](Path(root)):
            show(name, {"seconds": seconds})


if __name__ == "__main__":
    main()
