"""One GRPO step on a trainer: learn from groups as they arrive, then update."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from runtime.config.train import ObjectiveSettings
from runtime.objective import advantages, step_losses
from runtime.training.base import Learner, MicroBatch, Scored
from runtime.training.health import Health
from runtime.training.packing import Branch, Tree
from runtime.trajectory import Group

_Standardise = Callable[[Sequence[float | None]], list[float | None]]


class GrpoStep:
    def __init__(
        self, trainer: Learner, settings: ObjectiveSettings, temperature: float, updates: int
    ) -> None:
        self._trainer, self._settings = trainer, settings
        self._temperature, self._updates = temperature, updates
        self._needs_batch = updates > 1 or settings.std == "batch"
        self._held: list[Group] = []
        self._count = 0.0
        self._health = Health(settings)

    def learn(self, groups: Sequence[Group]) -> None:
        """With one update, adds the groups' gradient now. Else it waits for the whole batch."""
        if self._needs_batch:
            self._held += groups
        else:
            packs, count = self._pack(groups)
            self._accumulate(packs, None)
            self._count += count

    def finish(self) -> dict[str, float]:
        """Updates the weights, and returns the step's metrics."""
        lr = self._trainer.lr
        if not self._needs_batch:
            norms = [self._update(self._count)]
        else:
            self._held.sort(key=lambda group: group.slot)
            shares = [self._pack(self._held[i :: self._updates]) for i in range(self._updates)]
            # The first update sees the old weights anyway; the others' are scored before it.
            olds = [None, *(self._trainer.logprobs(p, self._temperature) for p, _ in shares[1:])]
            norms = []
            for (packs, count), old in zip(shares, olds, strict=True):
                self._accumulate(packs, old)
                norms.append(self._update(count))
        self._trainer.end_step()
        return {"grad_norm": float(np.mean(norms)), "lr": lr, **self._health.metrics()}

    def _update(self, count: float) -> float:
        self._trainer.reduce()
        self._health.collect(self._trainer.gather)
        self._health.check()
        return self._trainer.update(count) if count else 0.0

    def _pack(self, groups: Sequence[Group]) -> tuple[Sequence[MicroBatch], float]:
        """Returns this rank's micro-batches, and what all ranks' steps weigh together."""
        standardise: _Standardise = advantages
        if self._settings.std == "batch":
            batch = [score.reward for group in self._held for score in group.scores]
            standardise = partial(advantages, batch=batch)
        trees = [
            Tree(g.prompt.tokens, self._branches(g, standardise), g.prompt.codes) for g in groups
        ]
        trees = [tree.with_shared_opening() for tree in trees]
        count = sum(b.columns[:, 2].sum(dtype=float) for tree in trees for b in tree.branches)
        return self._trainer.pack(trees), count

    def _branches(self, group: Group, standardise: _Standardise) -> list[Scored]:
        branches = []
        of_group = standardise([score.reward for score in group.scores])
        for sample, advantage in zip(group.samples, of_group, strict=True):
            cells = sample.mask.sum(axis=1)
            if advantage is None or not cells.any():
                continue
            weight = (cells > 0) / ((cells > 0).sum() if self._settings.average == "sample" else 1)
            staleness = group.step - sample.versions[:, 1]
            columns = sample.logprobs, np.full(len(cells), advantage), weight, cells, staleness
            steps = Branch(sample.actions, sample.mask, parents=sample.parents).steps
            table = np.array(columns, np.float32).T[steps]
            branches.append(
                Scored(sample.actions, sample.mask, table, sample.context, parents=sample.parents)
            )
        return branches

    def _accumulate(self, packs: Sequence[MicroBatch], old: Sequence[Tensor] | None) -> None:
        reference = None
        if self._settings.kl and not self._trainer.has_exact_kl:
            reference = self._trainer.logprobs(packs, self._temperature, reference=True)

        def loss(index: int, logprobs: Tensor, exact_kl: Tensor | None = None) -> Tensor:
            rows = np.concatenate([_NO_STEPS, *(b.columns for b in packs[index].branches)])
            columns = torch.from_numpy(rows).to(logprobs.device, non_blocking=True)
            sampler, advantage, weight, cells, staleness = columns.T
            before = logprobs.detach() if old is None else old[index]
            losses = step_losses(
                self._settings,
                logprobs=logprobs,
                old=before,
                sampler=sampler,
                reference=None if reference is None else reference[index],
                advantage=advantage,
                exact_kl=exact_kl,
            )
            self._health.record(losses, weight, before, sampler, cells, staleness)
            return torch.dot(losses.loss, weight)

        self._trainer.accumulate(packs, self._temperature, loss)


_NO_STEPS = np.zeros((0, 5), np.float32)
