"""Strict conversion between a model folder and a family's weights, one tensor at a time."""

import json
import math
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from runtime.errors import ModelError
from runtime.families.backbone import Weight
from runtime.families.base import Family
from runtime.families.files import INDEX, ORIGIN, StoredTensors, read_json, save_tensors
from runtime.models import file_patterns

WeightSource = Callable[[Weight], Tensor]
_SHARD_BYTES = 2**31


def mismatches(family: Family, shapes: Mapping[str, tuple[int, ...]]) -> str:
    """Names the tensors that are missing, extra or misshapen; empty if there are none."""
    expected = {weight.name: weight.shape for weight in family.weights}
    problems = [f"{name} is missing" for name in expected if name not in shapes]
    for name, shape in shapes.items():
        if name in expected and shape != expected[name]:
            problems.append(f"{name} has shape {list(shape)}, not {list(expected[name])}")
        elif name not in expected and not family.is_unused(name):
            problems.append(f"{name} is not a tensor of this model")
    more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
    return "; ".join(problems[:5]) + more


def stored_weights(family: Family, folder: Path) -> WeightSource:
    stored = StoredTensors(folder)
    if problems := mismatches(family, stored.shapes):
        raise ModelError(f"{folder} does not match its config.json: {problems}")
    spare = {name for name in stored.shapes if not family.is_frozen(name)}
    spare -= {weight.name for weight in family.weights}

    def read(weight: Weight) -> Tensor:
        tensor = stored.read(weight.name)
        for head in spare if weight.role == "action_embedding" else ():
            if stored.shapes[head] == weight.shape and not torch.equal(stored.read(head), tensor):
                raise ModelError(f"config.json ties the head to the embedding, but {head} differs")
        return tensor

    return read


def random_weights(seed: int, device: torch.device) -> WeightSource:
    """Each tensor has its own stream, so the result does not depend on which rank draws it."""

    def draw(weight: Weight) -> Tensor:
        if len(weight.shape) == 1:
            return torch.ones(weight.shape, device=device)
        stream = torch.Generator(device).manual_seed(zlib.crc32(weight.name.encode(), seed))
        return torch.empty(weight.shape, device=device).normal_(0, 0.02, generator=stream)

    return draw


def model_files(family: Family, *, weights: bool) -> list[Path]:
    patterns = [*file_patterns(weights=weights), "additional_chat_templates/*.jinja"]
    return sorted(chain.from_iterable(map(family.folder.glob, patterns)))


def save_model(family: Family, weights: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Writes a model in the format it came in, with its tokenizer and frozen tensors."""
    for file in model_files(family, weights=False):
        if file.name not in (INDEX, ORIGIN):
            copy = folder / file.relative_to(family.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
    frozen: Iterable[tuple[str, Tensor]] = ()
    if any(family.folder.glob("*.safetensors")):
        base = StoredTensors(family.folder)
        frozen = ((name, base.read(name)) for name in filter(family.is_frozen, base.shapes))
    if problems := mismatches(family, write_tensors(chain(weights, frozen), folder)):
        raise ModelError(f"cannot save the model: {problems}")


def write_tensors(
    tensors: Iterable[tuple[str, Tensor]], folder: Path
) -> dict[str, tuple[int, ...]]:
    """Writes shards and their index, and the first tensor's dtype into config.json."""
    files, shapes, dtypes, size = {}, {}, [], 0
    for number, shard in enumerate(_shards(tensors), 1):
        file_name = f"model-{number:05d}.safetensors"
        save_tensors(shard, folder / file_name)
        for name, tensor in shard.items():
            files[name], shapes[name] = file_name, tuple(tensor.shape)
            dtypes.append(tensor.dtype)
            size += tensor.nbytes
    config = read_json(folder / "config.json")
    config.pop("torch_dtype", None)
    config["dtype"] = str(dtypes[0]).removeprefix("torch.")
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2))
    return shapes


def _shards(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    shard: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        size += tensor.nbytes
    yield shard


def parameter_count(family: Family) -> int:
    return sum(math.prod(weight.shape) for weight in family.weights)
