"""Measures a step's training, and stops the run when engine and trainer disagree."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from runtime.config.train import ObjectiveSettings
from runtime.errors import TrainingError
from runtime.objective import StepLosses

_FIELDS = ("loss", "clipped", "kl", "weight", "trainer", "sampler", "cells", "staleness")


class Health:
    def __init__(self, settings: ObjectiveSettings) -> None:
        self._settings = settings
        self._pending: list[Tensor] = []
        self._table = np.zeros((len(_FIELDS), 0))

    def record(self, losses: StepLosses, *rest: Tensor) -> None:
        """Takes a value a step for each of `_FIELDS`. They stay on the device: no sync."""
        self._pending.append(torch.stack([column.detach().float() for column in (*losses, *rest)]))

    def collect(self, gather: Callable[[Any], list[Any]]) -> None:
        """Brings all ranks' records together, so that they reach the same verdict."""
        own = [record.cpu().numpy() for record in self._pending]
        self._pending = []
        table = np.concatenate([self._table, *(r for rank in gather(own) for r in rank)], axis=1)
        self._table = table[:, table[_FIELDS.index("cells")] > 0]

    def check(self) -> None:
        """Only steps that the current weights sampled can show the two implementations' gap."""
        per_cell, fresh = self._gap() / self._of("cells"), self._of("staleness") == 0
        differs = "The engine does not run the model that the trainer does."
        drifts = "Lower rollout.max_staleness or train.lr."
        for setting, gaps, measure, meaning in (
            ("max_gap", per_cell[fresh], np.mean, differs),
            ("max_gap_p99", per_cell[fresh], _p99, differs),
            ("max_stale_gap", per_cell[~fresh], np.mean, drifts),
        ):
            bound = getattr(self._settings, setting)
            if len(gaps) and not measure(gaps) <= bound:
                raise TrainingError(
                    f"the gap between the sampler's and the trainer's log-probabilities is "
                    f"{measure(gaps):.3g}, past objective.{setting}={bound}, so the update was not "
                    f"applied. {meaning}"
                )

    def metrics(self) -> dict[str, float]:
        gap = self._gap()
        if not len(gap):
            return {}
        return {
            "loss": float(np.average(self._of("loss"), weights=self._of("weight"))),
            "logprob_gap": float(gap.mean()),
            "logprob_gap_p99": _p99(gap),
            "logprob_gap_max": float(gap.max()),
            "clipped": float(self._of("clipped").mean()),
            "entropy": float(-self._of("sampler").mean()),
            **({"kl": float(self._of("kl").mean())} if self._settings.kl else {}),
        }

    def _of(self, field: str) -> NDArray[np.float64]:
        column: NDArray[np.float64] = self._table[_FIELDS.index(field)]
        return column

    def _gap(self) -> NDArray[np.float64]:
        return np.abs(self._of("trainer") - self._of("sampler"))


def _p99(values: NDArray[np.float64]) -> float:
    return float(np.quantile(values, 0.99))
