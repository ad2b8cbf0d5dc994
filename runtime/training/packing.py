"""Lays samples out as prefix trees in padding-free rows, each prompt stored once."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from runtime.trajectory import PLACEHOLDER, Ids, Mask

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Branch:
    """One continuation of a prompt: [L, Q] actions and which of their cells are trained."""

    actions: NDArray[Any]
    mask: Mask
    parents: Ids | None = field(default=None, kw_only=True)
    """As in a `Trajectory`, with -1 for the prompt's end."""

    @property
    def steps(self) -> Indices:
        """The rows that get a log-probability. What an agent was only shown needs none."""
        rows = np.arange(len(self.actions))
        return rows if self.parents is None else rows[self.mask.any(axis=1)]

    @cached_property
    def shape(self) -> "_Shape":
        return _shape_of(
            np.arange(-1, len(self.mask) - 1) if self.parents is None else self.parents
        )


class _Shape(NamedTuple):
    """Each has a value for every row, except `inputs`."""

    parents: NDArray[np.integer]
    depths: Indices
    ends: Indices
    """Where the rows that come after it in its own history end."""
    inputs: Indices
    """The rows that another follows. The rest predict nothing, so they are never fed in."""


def _shape_of(parents: NDArray[np.integer]) -> _Shape:
    rows = np.arange(len(parents))
    depths, ends = rows.copy(), np.full_like(rows, len(rows))
    forks = np.flatnonzero(parents != rows - 1)
    for fork in forks:
        depth = depths[parents[fork]] + 1 if parents[fork] >= 0 else 0
        depths[fork:] += depth - depths[fork]
    for fork in forks[::-1]:
        ends[parents[fork] + 1 : fork] = fork
    return _Shape(parents, depths, ends, np.flatnonzero(ends > rows + 1))


@dataclass(frozen=True)
class Tree[B: Branch]:
    prompt: Ids
    branches: Sequence[B]
    codes: Ids | None = None
    """The rows that the prompt's placeholders stand for."""

    @property
    def tokens(self) -> int:
        return len(self.prompt) + sum(len(branch.shape.inputs) for branch in self.branches)

    def with_shared_opening(self) -> "Tree[B]":
        """Moves into the prompt what all of an agent's attempts were shown before anything else."""
        if not self.branches or self.branches[0].parents is None:
            return self
        openings = [branch.actions[: _opening(branch), 0] for branch in self.branches]
        alike = np.stack([opening[: min(map(len, openings))] for opening in openings])
        shared = int((alike == alike[0]).all(axis=0).cumprod().sum())
        rest = [
            replace(
                branch,
                actions=branch.actions[shared:],
                mask=branch.mask[shared:],
                parents=branch.shape.parents[shared:].astype(np.int32) - shared,
            )
            for branch in self.branches
        ]
        return Tree(np.append(self.prompt, alike[0, :shared]), rest, self.codes)


def _opening(branch: Branch) -> int:
    """How many rows come before the first that was sampled, and before the first fork."""
    is_stem = (branch.shape.ends == len(branch.mask)) & ~branch.mask.any(axis=1)
    return int(is_stem.cumprod().sum())


@dataclass(frozen=True)
class Pack[B: Branch]:
    """One micro-batch of T tokens and S steps. Its steps are its branches', in order."""

    branches: Sequence[B]
    positions: Indices
    """[T]."""
    ends: Indices
    """[T]. Token k is visible to the tokens from k up to, but not including, `ends[k]`."""
    is_prompt: Mask
    """[T]. Whether the input is the next of `prompt_inputs`, or else of `action_inputs`."""
    prompt_inputs: Ids
    action_inputs: Ids
    predictors: Indices
    """[S]. The token whose output predicts each step."""
    targets: Ids
    """[S, Q]."""
    mask: Mask
    """[S, Q]."""


def pack_trees[B: Branch](trees: Sequence[Tree[B]], cells: int) -> Pack[B]:
    # Every rank must run each micro-batch, so one with no work holds a token that predicts nothing.
    trees = trees or [Tree(np.zeros(1, np.int32), [])]
    positions, ends, is_prompt, predictors = [], [], [], [np.zeros(0, np.int64)]
    no_rows = np.zeros((0, cells), np.int32)
    rows, cursor = [no_rows], 0
    for tree in trees:
        length = len(tree.prompt)
        positions.append(np.arange(length))
        ends.append(np.full(length, cursor + tree.tokens))
        is_prompt.append(np.pad(tree.prompt != PLACEHOLDER, (0, tree.tokens - length)))
        rows += [] if tree.codes is None else [tree.codes]
        rows += [branch.actions[branch.shape.inputs] for branch in tree.branches]
        cursor += length
        last_of_prompt = cursor - 1
        for branch in tree.branches:
            parents, depths, row_ends, inputs = branch.shape
            positions.append(length + depths[inputs])
            ends.append(cursor + inputs.searchsorted(row_ends[inputs]))
            before = parents[branch.steps]
            tokens = cursor + inputs.searchsorted(before)
            predictors.append(np.where(before < 0, last_of_prompt, tokens))
            cursor += len(inputs)
    branches = [branch for tree in trees for branch in tree.branches]
    return Pack(
        branches=branches,
        positions=np.concatenate(positions),
        ends=np.concatenate(ends),
        is_prompt=np.concatenate(is_prompt),
        prompt_inputs=np.concatenate([tree.prompt[tree.prompt != PLACEHOLDER] for tree in trees]),
        action_inputs=np.concatenate(rows),
        predictors=np.concatenate(predictors),
        targets=np.concatenate([no_rows, *(b.actions[b.steps] for b in branches)]),
        mask=np.concatenate([no_rows.astype(np.bool_), *(b.mask[b.steps] for b in branches)]),
    )


def distribute[B: Branch](
    trees: Sequence[Tree[B]], budget: int, ranks: int
) -> list[list[list[Tree[B]]]]:
    """Returns each rank's micro-batches: equally many, balanced by tokens, and within `budget`.

    Only a single sample that is longer than the budget exceeds it, and then stands alone.
    """
    pieces = [piece for tree in trees for piece in _split(tree, budget)]
    if not pieces:
        return [[] for _ in range(ranks)]
    sized = sorted(((min(p.tokens, budget), p) for p in pieces), key=lambda pair: -pair[0])
    count = -(-sum(size for size, _ in sized) // (budget * ranks)) * ranks
    while True:
        batches: list[list[Tree[B]]] = [[] for _ in range(count)]
        loads = [(0, index) for index in range(count)]
        for size, piece in sized:
            for _ in range(ranks if loads[0][0] + size > budget else 0):
                heapq.heappush(loads, (0, len(batches)))
                batches.append([])
            load, lightest = loads[0]
            batches[lightest].append(piece)
            heapq.heapreplace(loads, (load + size, lightest))
        if len(batches) == count:
            return [batches[rank::ranks] for rank in range(ranks)]
        count = len(batches)  # Those that were opened late are light, so it is all dealt again.


def _split[B: Branch](tree: Tree[B], budget: int) -> Iterator[Tree[B]]:
    branches: list[B] = []
    tokens = len(tree.prompt)
    for branch in tree.branches:
        if branches and tokens + len(branch.shape.inputs) > budget:
            yield Tree(tree.prompt, branches, tree.codes)
            branches, tokens = [], len(tree.prompt)
        branches.append(branch)
        tokens += len(branch.shape.inputs)
    if branches:
        yield Tree(tree.prompt, branches, tree.codes)
