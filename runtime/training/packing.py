"""Lays samples out as prefix trees in padding-free rows, each prompt stored once."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from runtime.trajectory import PLACEHOLDER, Ids, Mask

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Branch:
    """One continuation of a prompt: [L, Q] actions and which of their cells are trained."""

    actions: NDArray[Any]
    mask: Mask


@dataclass(frozen=True)
class Tree[B: Branch]:
    prompt: Ids
    branches: Sequence[B]
    codes: Ids | None = None
    """The rows that the prompt's placeholders stand for."""

    @property
    def tokens(self) -> int:
        # A branch's last row predicts nothing, so it is never an input.
        return len(self.prompt) + sum(len(branch.actions) - 1 for branch in self.branches)


@dataclass(frozen=True)
class Pack[B: Branch]:
    """One micro-batch of T tokens and S steps. Its steps are its branches' rows, in order."""

    branches: Sequence[B]
    tree_sizes: Sequence[int]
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
        rows += [branch.actions[:-1] for branch in tree.branches]
        cursor += length
        last_of_prompt = cursor - 1
        for branch in tree.branches:
            inputs = np.arange(len(branch.actions) - 1)
            positions.append(length + inputs)
            ends.append(np.full_like(inputs, cursor + len(inputs)))
            predictors.append(np.append(last_of_prompt, cursor + inputs))
            cursor += len(inputs)
    branches = [branch for tree in trees for branch in tree.branches]
    return Pack(
        branches=branches,
        tree_sizes=[tree.tokens for tree in trees],
        positions=np.concatenate(positions),
        ends=np.concatenate(ends),
        is_prompt=np.concatenate(is_prompt),
        prompt_inputs=np.concatenate([tree.prompt[tree.prompt != PLACEHOLDER] for tree in trees]),
        action_inputs=np.concatenate(rows),
        predictors=np.concatenate(predictors),
        targets=np.concatenate([no_rows, *(branch.actions for branch in branches)]),
        mask=np.concatenate([no_rows.astype(np.bool_), *(branch.mask for branch in branches)]),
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
            load, lightest = loads[0]
            batches[lightest].append(piece)
            heapq.heapreplace(loads, (load + size, lightest))
        if max(loads)[0] <= budget:
            return [batches[rank::ranks] for rank in range(ranks)]
        count += ranks


def _split[B: Branch](tree: Tree[B], budget: int) -> Iterator[Tree[B]]:
    branches: list[B] = []
    tokens = len(tree.prompt)
    for branch in tree.branches:
        if branches and tokens + len(branch.actions) - 1 > budget:
            yield Tree(tree.prompt, branches, tree.codes)
            branches, tokens = [], len(tree.prompt)
        branches.append(branch)
        tokens += len(branch.actions) - 1
    if branches:
        yield Tree(tree.prompt, branches, tree.codes)
