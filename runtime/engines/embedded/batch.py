"""The samples being decoded, as tensors that stay on the device between steps."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime.config.engine import PAGE
from runtime.devices import fused
from runtime.engines.embedded.attention import Spans, find_tiles
from runtime.engines.embedded.decoder import Decoder
from runtime.engines.embedded.sampling import draw
from runtime.engines.embedded.slots import count_within
from runtime.families.base import Family
from runtime.trajectory import PLACEHOLDER, Floats, Ids, Mask, Prompt

Table = NDArray[np.int64]
"""A row of `Column`s for each sample."""


class Column:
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
    COUNT = 9


class State:
    PADDING = 0
    RUNNING = 1
    FINISHED = 2
    TRUNCATED = 3


STARTS = slice(Column.PROMPT_START, Column.START + 1)
LENGTHS = slice(Column.PROMPT_LENGTH, Column.STEPS + 1)
_PROGRESS = slice(Column.STEPS, Column.STATE + 1)
_PREFILL_ROWS = {"cpu": 2048, "cuda": 8192}


class Batch:
    def __init__(
        self,
        family: Family,
        rows: int,
        slots: int,
        cached: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Of the `slots`, only `cached` can have keys and values at a time."""
        self.decoder = Decoder(family, PAGE + cached, device, dtype)
        self._family, self._device = family, device
        slots += PAGE
        self._pages = torch.zeros(slots // PAGE, dtype=torch.int32, device=device)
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
        self._table = self._upload(np.zeros((self._sizes[-1], Column.COUNT), np.int64))
        self._tiles = self._upload(np.zeros((2 * self._sizes[-1], 3), np.int64))
        self._count = self._size = 0
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        self._is_here = False

    def arrive(self) -> None:
        if not self._is_here:
            self.decoder.arrive()
            if self._device.type == "cuda":
                self._capture_graphs()
        self._is_here = True

    def leave(self) -> None:
        """The graphs go too, since they point into what is freed."""
        self._graphs, self._is_here = {}, False
        self.decoder.leave()
        torch.cuda.empty_cache()

    def set_pages(self, table: NDArray[np.int32]) -> None:
        self._pages[:] = torch.from_numpy(table)

    def write_prompt(self, start: int, prompt: Prompt) -> None:
        self._tokens[start : start + len(prompt.tokens)] = torch.tensor(prompt.tokens)
        if prompt.codes is not None:
            slots = start + np.flatnonzero(prompt.tokens == PLACEHOLDER)
            self._actions[self._upload(slots)] = self._upload(prompt.codes).long()

    def write_streams(self, start: int, uniforms: NDArray[np.float64]) -> None:
        self._uniforms[start : start + len(uniforms)] = torch.from_numpy(uniforms)

    def begin(self, table: Table) -> Table:
        """Computes each new prompt once, and samples the first step of all of its rows."""
        last_states, prompt_of_row = self._cache_prompts(table)
        rows = self._upload(table)
        self._sample(last_states[self._upload(prompt_of_row)], rows)
        return rows.cpu().numpy()

    def recompute(self, table: Table) -> None:
        """Rebuilds the cache of unfinished samples under the current weights."""
        self._cache_prompts(table)
        self._prefill(table[:, STARTS], table[:, LENGTHS] - np.array([0, 1]), are_prompts=False)

    def load(self, table: Table) -> None:
        """Makes `table` the rows that `decode` advances."""
        self._count = len(table)
        self._size = next(size for size in self._sizes if size >= len(table))
        padded = np.tile(_PADDING, (self._size, 1))
        padded[: len(table)] = table
        tiles = find_tiles(padded[:, STARTS], self._decode_tile)
        self._table[: self._size] = torch.from_numpy(padded)
        self._tiles.zero_()[: len(tiles)] = torch.from_numpy(tiles)

    def decode(self, steps: int) -> Table:
        """Takes `steps` steps, then syncs once. Rows that end on the way stand still."""
        for _ in range(steps):
            if self._graphs:
                self._graphs[self._size].replay()
            else:
                with torch.inference_mode():
                    self._step()
        return self._table[: self._count].cpu().numpy().copy()

    def read(self, table: Table) -> list[tuple[Ids, Mask, Floats]]:
        """Returns each row's actions, mask and log-probabilities."""
        steps = table[:, Column.STEPS]
        slots = self._upload(np.repeat(table[:, Column.START], steps) + count_within(steps))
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
        starts, lengths, last = _spans_of(rows, self._actions)
        tiles = self._tiles[: 2 * self._size]
        spans = Spans(starts, lengths, tiles, self._decode_tile, self._pages)
        self._sample(self.decoder.forward(self.decoder.embed_actions(last), spans), rows)

    def _sample(self, hidden: Tensor, rows: Tensor) -> None:
        slots, temperatures, uniforms = _next_draws(rows, self._uniforms)
        drawn, logprobs = draw(self.decoder.logits(hidden), temperatures, uniforms)
        move = self._family.move(rows[:, Column.STEPS], drawn, rows[:, Column.MEMORY])
        memory = move.memory.contiguous()  # Or it would be a view of `rows`, of another stride.
        logprob, progress = _progress(rows, logprobs, move.sampled, memory, move.finished)
        rows[:, _PROGRESS] = progress
        self._actions[slots] = move.actions
        self._sampled[slots] = move.sampled
        self._logprobs[slots] = logprob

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
        is_last = lengths[:, 1] == count_within(counts) + 1
        lengths[:, 1] = count_within(counts) + 1
        last_states = []
        size = _PREFILL_ROWS[self._device.type]
        for part in (slice(first, first + size) for first in range(0, len(starts), size)):
            tiles = find_tiles(starts[part], self._prefill_tile)
            spans = Spans(
                self._upload(starts[part]),
                self._upload(lengths[part]),
                self._upload(tiles),
                self._prefill_tile,
                self._pages,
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


@fused(0)
def _spans_of(rows: Tensor, actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With each row's last action, which is its next input."""
    last = actions[rows[:, Column.START] + rows[:, Column.STEPS] - 1]
    return rows[:, STARTS].contiguous(), rows[:, LENGTHS].contiguous(), last


@fused(0)
def _next_draws(rows: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's slot, temperature and random numbers. One that has ended draws into slot 0."""
    slots = (rows[:, Column.START] + rows[:, Column.STEPS]) * (
        rows[:, Column.STATE] == State.RUNNING
    )
    return slots, rows[:, Column.TEMPERATURE].view(torch.double).float(), uniforms[slots]


@fused(0, 1, 2, 3, 4)
def _progress(
    rows: Tensor, logprobs: Tensor, sampled: Tensor, memory: Tensor, finished: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's log-probability, and its `_PROGRESS` columns after the step."""
    steps, running = rows[:, Column.STEPS] + 1, rows[:, Column.STATE] == State.RUNNING
    state = torch.where(steps < rows[:, Column.LIMIT], State.RUNNING, State.TRUNCATED)
    state = state.masked_fill(finished & rows[:, Column.MAY_STOP].bool(), State.FINISHED)
    progress = torch.stack([steps, memory, state], dim=1)
    return logprobs.where(sampled, 0).sum(dim=1), progress.where(
        running[:, None], rows[:, _PROGRESS]
    )


_PADDING = np.zeros(Column.COUNT, np.int64)
_PADDING[[Column.STEPS, Column.TEMPERATURE]] = 1, np.float64(1).view(np.int64)


def _graph_sizes(rows: int) -> list[int]:
    sizes = [8]
    while sizes[-1] < rows:
        sizes.append(sizes[-1] + min(sizes[-1], 64))
    return sizes
