"""What a timed run did, for a baseline to do again. Nothing here imports Antiphon.

Each baseline is a program that takes the run's folder, and prints the seconds of its stages.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

FOLDER = Path(sys.argv[1])
WORK: dict[str, Any] = json.loads((FOLDER / "work.json").read_text())
SETTINGS = WORK["settings"]
LENGTHS: list[list[int]] = [WORK["lengths"][0], *WORK["lengths"]]
"""Of each step's samples, group by group. The first step is a warm-up."""
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float32


def config_of(*part: str) -> dict[str, Any]:
    return json.loads(FOLDER.joinpath("model", *part, "config.json").read_text())


def backbone() -> tuple[dict[str, Any], int, int]:
    """Its config, with the cells of a step and the tokens of a prompt."""
    config, first = config_of(), (FOLDER / "train.jsonl").read_text().partition("\n")[0]
    prompt = len(json.loads(first)["prompt"].split())
    if "num_experts" in config:
        sys.exit("this baseline has only a dense model")
    if audio := config.get("audio_encoder_config"):
        cells = audio["num_codebooks"]
        return (
            config["text_config"] | {"vocab_size": cells * audio["vocab_size"]},
            cells,
            prompt + 3,
        )
    return config, 1, prompt


def now() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.monotonic()


class Clock:
    def __init__(self) -> None:
        self.steps: list[dict[str, float]] = []

    def each_step(self) -> Iterator[list[int]]:
        for lengths in LENGTHS:
            self.steps.append(defaultdict(float))
            yield lengths

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        began = now()
        yield
        self.steps[-1][name] += now() - began

    def report(self) -> None:
        steady = self.steps[1:]
        seconds = {name: fmean(step[name] for step in steady) for name in steady[0]}
        print(json.dumps(seconds))
