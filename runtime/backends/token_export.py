"""Writes a text or speech model from a checkpoint, one tensor at a time."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from runtime.errors import SettingsError
from runtime.export import Export
from runtime.families.base import Family
from runtime.families.checkpoint import save_model, stored_weights, write_tensors
from runtime.families.files import StoredTensors, save_tensors
from runtime.families.lora import adapters, merge
from runtime.families.text import Text
from runtime.training.stored import StoredState


def write_export(family: Family, export: Export, folder: Path) -> None:
    trained = Trained(family, export)
    part = family if export.standalone and isinstance(family, Text) and family.prefix else None
    if export.standalone and not part:
        raise SettingsError(f"standalone: {family.folder} is not a composite checkpoint")
    if export.adapter:
        _write_adapter(trained, part.prefix if part else "", folder)
    elif part:
        _write_standalone(trained, part, folder)
    else:
        save_model(family, trained.weights(), folder)


class Trained:
    """One checkpoint of a run, and the model that the run started from."""

    def __init__(self, family: Family, export: Export) -> None:
        run, settings, self.family = export.run, export.settings, family
        self.state, self.lora = StoredState(run.checkpoint(export.step)), settings.train.lora
        self._is_random = settings.model.random_weights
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
                tensor = merge(tensor.to(used), a, b, self.lora)
            yield weight.name, tensor.to(torch.promote_types(dtypes.get(weight.name, used), used))


def _write_adapter(trained: Trained, prefix: str, folder: Path) -> None:
    assert trained.lora
    family = trained.family
    pairs = adapters(family.weights, trained.lora.rank)

    def as_loaded(name: str) -> str:
        """peft looks for transformers' modules, not for the checkpoint's tensors."""
        if prefix:
            return name.removeprefix(prefix)
        return family.loaded_name(name) if isinstance(family, Text) else name

    tensors = {
        f"base_model.model.{as_loaded(factor.name)}": trained.state.read(factor)
        for pair in pairs.values()
        for factor in pair
    }
    save_tensors(tensors, folder / "adapter_model.safetensors")
    is_causal_model = isinstance(family, Text) and family.prefix == prefix
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM" if is_causal_model else None,
        "base_model_name_or_path": None if prefix else trained.base_name,
        "r": trained.lora.rank,
        "lora_alpha": trained.lora.alpha,
        "target_modules": [as_loaded(name).removesuffix(".weight") for name in pairs],
        "inference_mode": True,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config, indent=2))


def _write_standalone(trained: Trained, text: Text, folder: Path) -> None:
    ends = {"eos_token_id": list(text.stop_ids)}
    (folder / "config.json").write_text(json.dumps(text.config | ends))
    (folder / "generation_config.json").write_text(json.dumps(ends))
    text.tokenizer.save_pretrained(folder)
    write_tensors(((n.removeprefix(text.prefix), t) for n, t in trained.weights()), folder)
