"""Turns a run's checkpoint into a model folder, one tensor at a time, with no cluster."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
import yaml
from safetensors.torch import save_file
from torch import Tensor

from runtime.config.run import Settings
from runtime.errors import ModelError, RunFolderError, SettingsError
from runtime.families import load_family
from runtime.families.checkpoint import model_files, save_model, stored_weights, write_tensors
from runtime.families.files import StoredTensors, read_json
from runtime.families.lora import adapters, merge
from runtime.families.text import Text
from runtime.storage import durable
from runtime.storage.run_folder import RunFolder, fingerprint
from runtime.training.stored import StoredState

Choice = Literal["best", "last"] | int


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
    trained = Trained(run_folder, checkpoint)
    family = trained.family
    part = family if standalone and isinstance(family, Text) and family.prefix else None
    if standalone and not part:
        raise SettingsError(f"standalone: {family.folder} is not a composite checkpoint")
    if adapter and not trained.lora:
        raise SettingsError(f"adapter: {run_folder} was trained without train.lora")
    with _new_folder(destination) as folder:
        if adapter:
            _write_adapter(trained, part.prefix if part else "", folder)
        elif part:
            _write_standalone(trained, part, folder)
        else:
            save_model(family, trained.weights(), folder)
    return trained.step


class Trained:
    """One checkpoint of a run, and the model that the run started from."""

    def __init__(self, run_folder: Path, checkpoint: Choice) -> None:
        run, settings = RunFolder(run_folder), _settings(run_folder / "config.yaml")
        self.step = _choose(run, checkpoint)
        self._is_random = settings.model.random_weights
        self.family = load_family(settings.model.path, weights=not self._is_random)
        files = model_files(self.family, weights=not self._is_random)
        recorded = read_json(run_folder / "inputs.json").get("fingerprints", {})
        if fingerprint(*files) != recorded.get("model.path"):
            raise ModelError(
                f"{settings.model.path} has changed since the run. Point model.path in "
                f"{run_folder / 'config.yaml'} at the model that it started from."
            )
        if problem := run.checkpoints.damage(self.step):
            raise RunFolderError(f"{problem}. Choose another --checkpoint.")
        self.state, self.lora = StoredState(run.checkpoint(self.step)), settings.train.lora
        if self.lora and self._is_random and not settings.sft:
            raise ModelError("the run adapted random weights, which are stored nowhere")
        self._base = run.warm_start.absolute() if settings.sft else self.family.folder
        self.base_name = str(self._base) if settings.sft else settings.model.path

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yields the policy's tensors, with any adapter merged.

        They are never narrower than the run computed with: bfloat16 would round most of an fp32
        run's updates away.
        """
        dtypes = {} if self._is_random else StoredTensors(self.family.folder).dtypes
        used = self.state.dtype
        base = stored_weights(self.family, self._base) if self.lora else self.state.read
        factors = adapters(self.family.weights, self.lora.rank) if self.lora else {}
        for weight in self.family.weights:
            tensor = base(weight)
            if self.lora and weight.name in factors:
                a, b = map(self.state.read, factors[weight.name])
                tensor = merge(tensor, a, b, self.lora)
            yield weight.name, tensor.to(torch.promote_types(dtypes.get(weight.name, used), used))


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


def _write_adapter(trained: Trained, prefix: str, folder: Path) -> None:
    assert trained.lora
    pairs = adapters(trained.family.weights, trained.lora.rank)
    tensors = {
        f"base_model.model.{factor.name.removeprefix(prefix)}": trained.state.read(factor)
        for pair in pairs.values()
        for factor in pair
    }
    save_file(tensors, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = {
        "peft_type": "LORA",
        "base_model_name_or_path": None if prefix else trained.base_name,
        "r": trained.lora.rank,
        "lora_alpha": trained.lora.alpha,
        "target_modules": [name.removeprefix(prefix).removesuffix(".weight") for name in pairs],
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def _write_standalone(trained: Trained, text: Text, folder: Path) -> None:
    ends = {"eos_token_id": list(text.stop_ids)}
    (folder / "config.json").write_text(json.dumps(text.config | ends))
    (folder / "generation_config.json").write_text(json.dumps(ends))
    text.tokenizer.save_pretrained(folder)
    write_tensors(((n.removeprefix(text.prefix), t) for n, t in trained.weights()), folder)
