"""Turns a run's checkpoint into a model folder, one tensor at a time, with no cluster."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import yaml

from runtime.backends import load_backend
from runtime.config.run import Settings
from runtime.errors import ModelError, RunFolderError, SettingsError
from runtime.families.files import read_json
from runtime.storage import durable
from runtime.storage.run_folder import RunFolder, fingerprint

Choice = Literal["best", "last"] | int


@dataclass(frozen=True)
class Export:
    """Which checkpoint to write, and in which form."""

    run: RunFolder
    settings: Settings
    step: int
    adapter: bool
    standalone: bool


def export(
    run_folder: Path,
    destination: Path,
    checkpoint: Choice = "best",
    adapter: bool = False,
    standalone: bool = False,
) -> int:
    """Returns the step of the checkpoint that it wrote."""
    if os.path.lexists(destination):
        raise SettingsError(f"{destination} exists, and export never overwrites; choose a new path")
    run, settings = RunFolder(run_folder), _settings(run_folder / "config.yaml")
    step, model, lora = _choose(run, checkpoint), settings.model, settings.train.lora
    backend = load_backend(model.path, weights=not model.random_weights)
    recorded = read_json(run_folder / "inputs.json").get("fingerprints", {})
    if fingerprint(*backend.files(weights=not model.random_weights)) != recorded.get("model.path"):
        raise ModelError(
            f"{model.path} has changed since the run. Point model.path in "
            f"{run_folder / 'config.yaml'} at the model that it started from."
        )
    if problem := run.checkpoints.damage(step):
        raise RunFolderError(f"{problem}. Choose another --checkpoint.")
    if lora and model.random_weights and not settings.sft:
        raise ModelError("the run adapted random weights, which are stored nowhere")
    if adapter and not lora:
        raise SettingsError(f"adapter: {run_folder} was trained without train.lora")
    with _new_folder(destination) as folder:
        backend.export(Export(run, settings, step, adapter, standalone), folder)
    return step


def _settings(file: Path) -> Settings:
    try:
        return Settings.model_validate(yaml.safe_load(file.read_bytes()))
    except (OSError, yaml.YAMLError, ValueError) as error:
        reason = " ".join(str(error).split())
        raise RunFolderError(f"{file.parent} is not a readable run folder: {reason}") from None


def _choose(run: RunFolder, choice: Choice) -> int:
    if not run.last_checkpoint:
        raise RunFolderError(f"{run.path} holds no checkpoint yet")
    kept = run.checkpoints.steps
    if choice == "last":
        return kept[-1]
    if choice == "best":
        return run.checkpoints.best(run.held_out_rewards)
    if choice not in kept:
        raise SettingsError(
            f"{run.path} keeps no checkpoint {choice!r}; choose best, last or one of "
            f"{', '.join(map(str, kept))}"
        )
    return choice


@contextmanager
def _new_folder(destination: Path) -> Iterator[Path]:
    """It appears whole or not at all. The rename fails rather than replace anything."""
    partial = destination.with_name(f"{destination.name}.{uuid.uuid4().hex}{durable.PARTIAL}")
    try:
        durable.make_folder(partial)
        yield partial
        for path in (*partial.iterdir(), partial):
            durable.flush(path)
        partial.rename(destination)
    except OSError as error:
        raise RunFolderError(f"cannot write {destination}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
