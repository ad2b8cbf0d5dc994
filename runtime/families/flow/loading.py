"""Loads a pipeline's diffusers models, and gives the transformer its adapter."""

import math
import zlib
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from runtime.config.train import LoraSettings
from runtime.errors import ModelError
from runtime.families.files import read_json


def diffusers_class(config: Mapping[str, Any]) -> Any:
    import diffusers

    return getattr(diffusers, config["_class_name"])


def empty_model(folder: Path) -> Any:
    """Its parameters have shapes, and no memory."""
    from accelerate import init_empty_weights

    config = read_json(folder / "config.json")
    with init_empty_weights():
        return diffusers_class(config).from_config(config)


def stored_model(folder: Path, dtype: torch.dtype) -> Any:
    """Frozen, and on the CPU. diffusers keeps in fp32 the layers that need it."""
    kind = diffusers_class(read_json(folder / "config.json"))
    try:
        model, report = kind.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, output_loading_info=True
        )
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot load {folder}: {' '.join(str(error).split())}") from None
    if wrong := [*report["missing_keys"], *report["unexpected_keys"]]:
        raise ModelError(f"{folder} does not match its config.json, at {', '.join(wrong[:3])}")
    return model.requires_grad_(False)


def random_model(folder: Path, dtype: torch.dtype, seed: int, place: torch.device) -> Any:
    """Drawn on the CPU, so that every process gets the same, whatever its device."""
    model = empty_model(folder)
    exact = set(model._keep_in_fp32_modules or ())
    shapes = {name: empty.shape for name, empty in model.named_parameters()}

    def draw(name: str) -> Tensor:
        tensor = _draw(name, shapes[name], seed)
        return tensor.to(place, tensor.dtype if exact.intersection(name.split(".")) else dtype)

    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        drawn = dict(zip(shapes, threads.map(draw, shapes), strict=True))
    model.load_state_dict(drawn, strict=False, assign=True)
    return model.eval().requires_grad_(False)


def add_adapter(model: Any, layers: Sequence[str], lora: LoraSettings) -> None:
    from peft import LoraConfig

    alpha: Any = lora.alpha  # peft says int, and only divides it by the rank.
    model.add_adapter(LoraConfig(r=lora.rank, lora_alpha=alpha, target_modules=list(layers)))


def adapter_of(model: Any) -> dict[str, nn.Parameter]:
    """The adapter's factors, under the names that diffusers stores them by."""
    named = model.named_parameters()
    return {name.replace(".default.", "."): factor for name, factor in named if ".lora_" in name}


def empty_adapter(
    pipeline: Path, layers: Sequence[str], lora: LoraSettings
) -> dict[str, nn.Parameter]:
    add_adapter(model := empty_model(pipeline / "transformer"), layers, lora)
    return adapter_of(model)


def scaled(adapter: Mapping[str, Tensor], lora: LoraSettings, power: int = 1) -> dict[str, Tensor]:
    """Puts the adapter's scale into B, so that whoever loads it need not be told alpha.

    A `power` of -1 takes it out again.
    """
    scale = (lora.alpha / lora.rank) ** power
    return {name: factor * (scale if ".lora_B." in name else 1) for name, factor in adapter.items()}


def first_factor(name: str, shape: torch.Size, seed: int) -> Tensor:
    """B is zero, so that training starts from the base model."""
    return torch.zeros(shape) if ".lora_B." in name else _draw(name, shape, seed)


def _draw(name: str, shape: torch.Size, seed: int) -> Tensor:
    if (inputs := math.prod(shape[1:])) == 1:
        return torch.full(shape, float(not name.endswith("bias")))
    stream = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
    return torch.empty(shape).normal_(0, inputs**-0.5, generator=stream)
