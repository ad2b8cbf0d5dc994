"""The samples being decoded, as tensors that stay on the device between steps."""

from enum import IntEnum

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime.engines.embedded.attention import Spans, find_tiles
from runtime.engines.embedded.decoder import Decoder
from runtime.engines.embedded.sampling import draw
from runtime.families.base import Family
from runtime.trajectory import PLACEHOLDER, Floats, Ids, Mask, Prompt

Table = NDArray[np.int64]
"""A row of `Column`s for each sample."""


class Column(IntEnum):
    PROMPT_START = 0
    START = 1
    PROMPT_LENGTH = 2
    STEPS = 3
    """How many steps have been sampled. Step i is kept at slot START + i."""
    MEMORY = 4
    STATE = 5
    LIMIT = 6
    MAY_STOP = 7
    TEMPERATURE = 8
    """The bits of a float64."""


class State(IntEnum):
    PADDING = 0
    RUNNING = 1
    FINISHED = 2
    TRUNCATED = 3


_STARTS = slice(Column.PROMPT_START, Column.START + 1)
_LENGTHS = slice(Column.PROMPT_LENGTH, Column.STEPS + 1)
_PROGRESS = slice(Column.STEPS, Column.STATE + 1)
_PREFILL_ROWS = {"cpu": 2048, "cuda": 8192}


class Batch:
    def __init__(
        self, family: Family, rows: int, slots: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.decoder = Decoder(family, slots, device, dtype)
        self._family, self._device = family, device
        self._tokens = torch.zeros(slots, dtype=torch.long, device=device)
        self._actions = torch.zeros((slots, family.cells), dtype=torch.long, device=device)
        self._sampled = torch.zeros((slots, family.cells), dtype=torch.bool, device=device)
        self._logprobs = torch.zeros(slots, device=device)
        self._uniforms = torch.zeros((slots, family.cells, 2), dtype=torch.double, device=device)

        ratio = family.backbone.heads // family.backbone.kv_heads
        on_gpu = device.type == "cuda"
        self._decode_tile = max(1, min(8, 64 // ratio)) if on_gpu else 64
        self._prefill_tile = max(1, 64 // ratio) if on_gpu else 256
        self._sizes = _graph_sizes(rows) if on_gpu else list(range(1, rows + 1))
        self._table = self._upload(np.zeros((self._sizes[-1], len(Column)), np.int64))
        self._tiles = self._upload(np.zeros((2 * self._sizes[-1], 3), np.int64))
        self._count = self._size = 0
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        if on_gpu:
            self._capture_graphs()

    def write_prompt(self, start: int, prompt: Prompt, uniforms: NDArray[np.float64]) -> None:
        """Stores a prompt, and right after it the random streams of its samples."""
        middle = start + len(prompt.tokens)
        self._tokens[start:middle] = torch.tensor(prompt.tokens)
        if prompt.codes is not None:
            slots = start + np.flatnonzero(prompt.tokens == PLACEHOLDER)
            self._actions[self._upload(slots)] = self._upload(prompt.codes).long()
        self._uniforms[middle : middle + len(uniforms)] = torch.from_numpy(uniforms)

    def begin(self, table: Table) -> Table:
        """Computes each new prompt once, and samples the first step of all of its rows."""
        last_states, prompt_of_row = self._cache_prompts(table)
        rows = self._upload(table)
        self._sample(last_states[self._upload(prompt_of_row)], rows)
        return rows.cpu().numpy()

    def recompute(self, table: Table) -> None:
        """Rebuilds the cache of unfinished samples under the current weights."""
        self._cache_prompts(table)
        self._prefill(table[:, _STARTS], table[:, _LENGTHS] - np.array([0, 1]), are_prompts=False)

    def load(self, table: Table) -> None:
        """Makes `table` the rows that `decode` advances."""
        self._count = len(table)
        self._size = next(size for size in self._sizes if size >= len(table))
        padded = np.tile(_PADDING, (self._size, 1))
        padded[: len(table)] = table
        tiles = find_tiles(padded[:, _STARTS], self._decode_tile)
        self._table[: self._size] = torch.from_numpy(padded)
        self._tiles.zero_()[: len(tiles)] = torch.from_numpy(tiles)

    def decode(self, steps: int) -> Table:
        """Takes `steps` steps, then syncs once. Rows that end on the way stand still."""
        for _ in range(steps):
            if self._graphs:
                self._graphs[self._size].replay()
            else:
                self._step()
        return self._table[: self._count].cpu().numpy().copy()

    def read(self, table: Table) -> list[tuple[Ids, Mask, Floats]]:
        """Returns each row's actions, mask and log-probabilities."""
        steps = table[:, Column.STEPS]
        slots = self._upload(np.repeat(table[:, Column.START], steps) + _count_within(steps))
        actions, sampled, logprobs = (
            np.split(store[slots].to("cpu", dtype).numpy(), steps.cumsum()[:-1])
            for store, dtype in (
                (self._actions, torch.int32),
                (self._sampled, torch.bool),
                (self._logprobs, torch.float32),
            )
        )
        return list(zip(actions, sampled, logprobs, strict=True))

    def _step(self) -> None:
        rows = self._table[: self._size]
        starts, lengths = rows[:, _STARTS].contiguous(), rows[:, _LENGTHS].contiguous()
        spans = Spans(starts, lengths, self._tiles[: 2 * self._size], self._decode_tile)
        inputs = self.decoder.embed_actions(self._actions[starts[:, 1] + lengths[:, 1] - 1])
        self._sample(self.decoder.forward(inputs, spans), rows)

    def _sample(self, hidden: Tensor, rows: Tensor) -> None:
        steps, running = rows[:, Column.STEPS], rows[:, Column.STATE] == State.RUNNING
        slots = (rows[:, Column.START] + steps) * running
        temperatures = rows[:, Column.TEMPERATURE].view(torch.double).float()
        drawn, logprobs = draw(self.decoder.logits(hidden), temperatures, self._uniforms[slots])
        move = self._family.move(steps, drawn, rows[:, Column.MEMORY])
        self._actions[slots] = move.actions
        self._sampled[slots] = move.sampled
        self._logprobs[slots] = logprobs.where(move.sampled, 0).sum(dim=1)
        state = torch.where(steps + 1 < rows[:, Column.LIMIT], State.RUNNING, State.TRUNCATED)
        state = state.masked_fill(move.finished & rows[:, Column.MAY_STOP].bool(), State.FINISHED)
        progress = torch.stack([steps + 1, move.memory, state], dim=1)
        rows[:, _PROGRESS] = progress.where(running[:, None], rows[:, _PROGRESS])

    def _cache_prompts(self, table: Table) -> tuple[Tensor, NDArray[np.intp]]:
        starts, first, prompt_of_row = np.unique(
            table[:, Column.PROMPT_START], return_index=True, return_inverse=True
        )
        lengths, empty = table[first, Column.PROMPT_LENGTH], np.zeros_like(starts)
        spans = np.stack([empty, starts], axis=1), np.stack([empty, lengths], axis=1)
        return torch.cat(self._prefill(*spans, are_prompts=True)), prompt_of_row

    def _prefill(self, starts: Table, lengths: Table, *, are_prompts: bool) -> list[Tensor]:
        """Runs every token of the given own spans, in order. Returns each one's last state."""
        counts = lengths[:, 1]
        starts, lengths = np.repeat(starts, counts, axis=0), np.repeat(lengths, counts, axis=0)
        is_last = lengths[:, 1] == _count_within(counts) + 1
        lengths[:, 1] = _count_within(counts) + 1
        last_states = []
        size = _PREFILL_ROWS[self._device.type]
        for part in (slice(first, first + size) for first in range(0, len(starts), size)):
            tiles = find_tiles(starts[part], self._prefill_tile)
            spans = Spans(
                self._upload(starts[part]),
                self._upload(lengths[part]),
                self._upload(tiles),
                self._prefill_tile,
            )
            slots = spans.starts[:, 1] + spans.lengths[:, 1] - 1
            inputs = self.decoder.embed_actions(self._actions[slots])
            if are_prompts:
                tokens = self._tokens[slots]
                text = self.decoder.embed_prompt(tokens.clamp(min=0))
                inputs = text.where(tokens[:, None] != PLACEHOLDER, inputs)
            last_rows = self._upload(np.flatnonzero(is_last[part]))
            last_states.append(self.decoder.forward(inputs, spans)[last_rows])
        return last_states

    def _capture_graphs(self) -> None:
        pool = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):
            self.load(np.tile(_PADDING, (size, 1)))
            self._step()  # Compiles, which cannot happen during a capture.
            self._graphs[size] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graphs[size], pool, capture_error_mode="thread_local"):
                self._step()

    def _upload(self, array: NDArray[np.integer]) -> Tensor:
        return torch.tensor(np.ascontiguousarray(array), device=self._device)


_PADDING = np.zeros(len(Column), np.int64)
_PADDING[[Column.STEPS, Column.TEMPERATURE]] = 1, np.float64(1).view(np.int64)


def _graph_sizes(rows: int) -> list[int]:
    sizes = [8]
    while sizes[-1] < rows:
        sizes.append(sizes[-1] + min(sizes[-1], 64))
    return sizes


def _count_within(counts: NDArray[np.int64]) -> NDArray[np.int64]:
    """For counts of 2 and 3, returns 0, 1, 0, 1, 2."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
