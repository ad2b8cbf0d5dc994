"""One GRPO step on a trainer: learn from groups as they arrive, then update."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from runtime.config.train import ObjectiveSettings
from runtime.objective import advantages, step_losses
from runtime.training.health import Health
from runtime.training.packing import Branch, Pack, Tree
from runtime.training.trainer import Trainer
from runtime.trajectory import Floats, Group


@dataclass(frozen=True)
class _Scored(Branch):
    columns: Floats
    """[L, 5]: sampler log-probability, advantage, weight in the loss, cells, staleness."""


class GrpoStep:
    def __init__(
        self, trainer: Trainer, settings: ObjectiveSettings, temperature: float, updates: int
    ) -> None:
        self._trainer, self._settings = trainer, settings
        self._temperature, self._updates = temperature, updates
        self._held: list[Group] = []
        self._count = 0.0
        self._health = Health(settings)

    def learn(self, groups: Sequence[Group]) -> None:
        """With one update, adds the groups' gradient now. Several updates need the whole batch."""
        if self._updates > 1:
            self._held += groups
        else:
            packs, count = self._pack(groups)
            self._accumulate(packs, None)
            self._count += count

    def finish(self) -> dict[str, float]:
        """Updates the weights, and returns the step's metrics."""
        lr = self._trainer.lr
        if self._updates == 1:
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

    def _pack(self, groups: Sequence[Group]) -> tuple[list[Pack[_Scored]], float]:
        """Returns this rank's micro-batches, and what all ranks' steps weigh together."""
        trees = [Tree(g.prompt.tokens, self._branches(g), g.prompt.codes) for g in groups]
        count = sum(b.columns[:, 2].sum(dtype=float) for tree in trees for b in tree.branches)
        return self._trainer.pack(trees), count

    def _branches(self, group: Group) -> list[_Scored]:
        branches = []
        of_group = advantages([score.reward for score in group.scores])
        for sample, advantage in zip(group.samples, of_group, strict=True):
            cells = sample.mask.sum(axis=1)
            if advantage is None or not cells.any():
                continue
            weight = (cells > 0) / ((cells > 0).sum() if self._settings.average == "sample" else 1)
            staleness = group.step - sample.versions[:, 1]
            columns = np.broadcast_arrays(sample.logprobs, advantage, weight, cells, staleness)
            branches.append(_Scored(sample.actions, sample.mask, np.stack(columns, 1, dtype="f4")))
        return branches

    def _accumulate(self, packs: Sequence[Pack[_Scored]], old: Sequence[Tensor] | None) -> None:
        reference = None
        if self._settings.kl:
            reference = self._trainer.logprobs(packs, self._temperature, reference=True)

        def loss(index: int, logprobs: Tensor) -> Tensor:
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
            )
            self._health.record(losses, weight, before, sampler, cells, staleness)
            return torch.dot(losses.loss, weight)

        self._trainer.accumulate(packs, self._temperature, loss)


_NO_STEPS = np.zeros((0, 5), np.float32)
