"""Turns a run's checkpoint into a model folder, one tensor at a time, with no cluster."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from runtime.backends import load_backend
from runtime.backends.base import Backend
from runtime.config.run import Settings
from runtime.errors import ModelError, RunFolderError, SettingsError
from runtime.families.files import ORIGIN, read_json
from runtime.paths import exists
from runtime.storage import durable
from runtime.storage.checksums import fingerprint
from runtime.storage.run_folder import RunFolder

Choice = Literal["best", "last"] | int


@dataclass(frozen=True)
class Export:
    """Which checkpoint to write, and in which form."""

    run: RunFolder
    settings: Settings
    step: int
    adapter: bool = False
    standalone: bool = False


@dataclass(frozen=True)
class Origin:
    """Where the export in `folder` came from."""

    folder: Path
    run: Path
    step: int
    base: str
    """The fingerprint of the weights that training started from."""

    def check_base(self, settings: Settings, backend: Backend) -> None:
        if _fingerprint_base(settings, backend) != self.base:
            base = RunFolder(settings.output).warm_start if settings.sft else settings.model.path
            raise ModelError(
                f"{self.folder} was not trained from {base}, or that is gone. Pass the model that "
                "it started from, as model.path=FOLDER model.random_weights=false sft=null."
            )


def export(
    run_folder: Path,
    destination: Path,
    checkpoint: Choice = "best",
    adapter: bool = False,
    standalone: bool = False,
    trust: bool = False,
) -> int:
    """Returns the step of the checkpoint that it wrote."""
    refuse_existing(destination)
    run = RunFolder(run_folder)
    settings = run.settings().model_copy(update={"output": run_folder})
    if not trust:
        run.refuse_strangers(settings.code.keys() & {"model.family"})
    backend = load_backend(settings.model)
    chosen = open_checkpoint(settings, backend, checkpoint)
    if adapter and not settings.train.lora:
        raise SettingsError(f"adapter: {run_folder} was trained without train.lora")
    with new_folder(destination) as folder:
        backend.export(replace(chosen, adapter=adapter, standalone=standalone), folder)
        run_from_here = os.path.relpath(run_folder.resolve(), destination.resolve())
        origin = {"format": 1, "step": chosen.step, "run": run_from_here}
        origin["base"] = _fingerprint_base(settings, backend)
        (folder / ORIGIN).write_text(json.dumps(origin))
    return chosen.step


def open_checkpoint(settings: Settings, backend: Backend, choice: Choice) -> Export:
    """Proves that the checkpoint is whole, and that the model it started from is unchanged."""
    run, model = RunFolder(settings.output), settings.model
    step, files = _choose(run, choice), backend.files(weights=not model.random_weights)
    if fingerprint(*files) != run.fingerprints.get("model.path"):
        raise ModelError(
            f"{model.path} has changed since the run. Point model.path in "
            f"{run.path / 'config.yaml'} at the model that it started from."
        )
    run.check_warm_start()
    if problem := run.checkpoints.damage(step):
        raise RunFolderError(f"{problem}. Choose another --checkpoint.")
    if settings.train.lora and model.random_weights and not settings.sft:
        raise ModelError("the run adapted random weights, which are stored nowhere")
    return Export(run, settings, step)


def origin_of(folder: Path) -> Origin | None:
    if not exists(file := folder / ORIGIN):
        return None
    match read_json(file):
        case {"format": 1, "run": str(run), "step": int(step), "base": str(base)} if step > 0:
            return Origin(folder, (folder.resolve() / run).resolve(), step, base)
    raise ModelError(f"{file} is damaged, or needs a newer version of Antiphon")


def _fingerprint_base(settings: Settings, backend: Backend) -> str:
    files = backend.files(weights=not settings.model.random_weights)
    if settings.sft:
        files = sorted(RunFolder(settings.output).warm_start.glob("*"))
    return fingerprint(*(file for file in files if file.suffix == ".safetensors"))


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


def refuse_existing(destination: Path) -> None:
    if os.path.lexists(destination):
        raise SettingsError(f"{destination} exists, and Antiphon never overwrites; choose another")


@contextmanager
def new_folder(destination: Path) -> Iterator[Path]:
    """It appears whole or not at all. The rename fails rather than replace anything."""
    partial = destination.with_name(f"{destination.name}.{uuid.uuid4().hex}{durable.PARTIAL}")
    try:
        durable.make_folder(partial)
        yield partial
        for path in (*partial.rglob("*"), partial):
            durable.flush(path)
        partial.rename(destination)
    except OSError as error:
        raise RunFolderError(f"cannot write {destination}: {error}") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)
