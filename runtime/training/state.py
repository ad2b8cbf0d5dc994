"""Saves and restores the fp32 weights and Adam's moments, with no gathering.

Megatron's distributed optimizer gives each rank a flat range of each parameter, and its own way to
reshard that gathers the whole state on every rank. Here a range is cut into rectangles of the
checkpoint's tensors instead, so what is stored does not depend on the layout.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from runtime.errors import RunFolderError
from runtime.training.shards import Part
from runtime.training.stored import MOMENTS, UPDATES, WEIGHTS, StoredState

Corner = tuple[int, int]
_READERS = 8


def save_state(optimizer: Any, parts: Sequence[Part], folder: Path) -> None:
    def sharded(key: str, shape: Corner, corner: Corner, data: Tensor) -> ShardedTensor:
        return ShardedTensor(key, data, data.dtype, tuple(data.shape), shape, corner, None)

    tensors = [
        sharded(key, part.weight.matrix, corner, data)
        for key, part, corner, data in _rectangles(optimizer, parts)
        if not part.is_copy
    ]
    # A rank's range may hold nothing but padding, and then it has counted no updates.
    counts = [state["step"] for *_, state in _ranges(optimizer)]
    updates = torch.full((1, 1), float(max(counts, default=0)), device=parts[0].parameter.device)
    torch.distributed.all_reduce(updates, torch.distributed.ReduceOp.MAX)
    if torch.distributed.get_rank() == 0:
        tensors.append(sharded(UPDATES, (1, 1), (0, 0), updates))
    try:
        dist_checkpointing.save({"state": tensors}, str(folder), validate_access_integrity=False)
    except CheckpointException as error:  # torch's writer drops the system's reason.
        (reason, _), *_ = error.failures.values()
        raise RunFolderError(
            f"cannot write a checkpoint to {folder} ({reason}). If the disk or your quota is full, "
            "make room, and the same command resumes."
        ) from None


@torch.no_grad()
def load_state(optimizer: Any, parts: Sequence[Part], folder: Path) -> None:
    stored = StoredState(folder)
    with ThreadPoolExecutor(_READERS) as threads:
        reads = [
            threads.submit(stored.read_into, data, key, part.weight.matrix, corner)
            for key, part, corner, data in _rectangles(optimizer, parts)
        ]
    for read in reads:
        read.result()
    updates = torch.empty(1, 1)
    stored.read_into(updates, UPDATES, (1, 1))
    for parameter, start, master, state in _ranges(optimizer):
        state["step"].fill_(updates.item())
        parameter.view(-1)[start : start + len(master)] = master


def move_state(optimizer: Any, device: torch.device) -> None:
    """In fp32 there are no weights besides the model's, and those stay."""
    for parameter, _, master, state in _ranges(optimizer):
        for tensor in (*state.values(), *([master] if master.dtype != parameter.dtype else [])):
            tensor.data = tensor.data.to(device, non_blocking=True)


def _ranges(optimizer: Any) -> Iterator[tuple[Tensor, int, Tensor, dict[str, Tensor]]]:
    """For each parameter that this rank updates: where its range starts, and that range's state."""
    for shard in optimizer.chained_optimizers:
        adam = shard.optimizer
        for parameter, (group, index) in shard.model_param_group_index_map.items():
            master = adam.param_groups[group]["params"][index]
            if not adam.state[master]:  # Adam makes it at its first step.
                adam.state[master] = {name: torch.zeros_like(master) for name in MOMENTS}
                adam.state[master]["step"] = master.new_zeros(())
            start = shard._get_model_param_range_map(parameter)["param"].start
            yield parameter, start, master, adam.state[master]


def _rectangles(
    optimizer: Any, parts: Sequence[Part]
) -> Iterator[tuple[str, Part, Corner, Tensor]]:
    ranges = {id(entry[0]): entry[1:] for entry in _ranges(optimizer)}
    for part in parts:
        if id(part.parameter) not in ranges:
            continue
        start, master, state = ranges[id(part.parameter)]
        flats = {WEIGHTS: master.detach(), **{name: state[name] for name in MOMENTS}}
        for first, corner, (rows, columns) in _cut(part, start, start + len(master)):
            for kind, flat in flats.items():
                data = flat[first - start :][: rows * columns].view(rows, columns)
                yield f"{kind}/{part.weight.name}", part, corner, data


def _cut(part: Part, start: int, end: int) -> Iterator[tuple[int, Corner, tuple[int, int]]]:
    """Cuts a range where it meets each run: the rest of a row, whole rows, the start of a row."""
    runs, rows, width = part.shape
    for run in range(runs):
        origin = part.start + run * part.spacing
        at, stop = max(start - origin, 0), min(end - origin, rows * width)
        while at < stop:
            row, column = divmod(at, width)
            columns = min(width - column, stop - at)
            height = (stop - at) // width if columns == width else 1
            corner = (part.corner[0] + run * rows + row, part.corner[1] + column)
            yield origin + at, corner, (height, columns)
            at += height * columns
