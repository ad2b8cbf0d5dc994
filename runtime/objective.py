"""GRPO's advantages and clipped objective, for every family."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from runtime.config.train import ObjectiveSettings


def advantages(
    rewards: Sequence[float | None], batch: Sequence[float | None] = ()
) -> list[float | None]:
    """Standardises one group's rewards by their sample deviation, or by the whole `batch`'s.

    A failed score (None) gets no advantage and does not move the baseline. The guard against a
    tiny deviation is relative, so the unit of the reward does not matter.
    """
    scored = np.array([reward for reward in rewards if reward is not None], np.float64)
    if len(scored) < 2 or np.ptp(scored) <= 1e-9 * np.abs(scored).max():
        return [None if reward is None else 0.0 for reward in rewards]
    spread = np.array([reward for reward in batch or rewards if reward is not None], np.float64)
    scale = np.abs(spread).max()
    mean, deviation = (scored / scale).mean(), (spread / scale).std(ddof=1)
    return [None if r is None else float((r / scale - mean) / deviation) for r in rewards]


class StepLosses(NamedTuple):
    """Each has a value for every step."""

    loss: Tensor
    clipped: Tensor
    kl: Tensor


def step_losses(
    settings: ObjectiveSettings,
    *,
    logprobs: Tensor,
    old: Tensor,
    sampler: Tensor,
    reference: Tensor | None,
    advantage: Tensor,
    exact_kl: Tensor | None = None,
) -> StepLosses:
    """`old` is the trainer's log-probability before this batch's first update.

    The ratio to `old` measures how far the updates have moved. The importance weight corrects for
    the samples having come from `sampler`: another implementation, and maybe older weights. The KL
    is estimated from the `reference`'s log-probability where it has no closed form.
    """
    ratio = (logprobs - old).clamp(max=_LARGEST_LOG_RATIO).exp()
    bounded = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    clipped = bounded * advantage < ratio * advantage
    loss = -torch.where(clipped, bounded, ratio) * advantage
    kl = torch.zeros_like(loss) if exact_kl is None else exact_kl
    if reference is not None:
        log_ratio = (reference - logprobs).clamp(max=_LARGEST_LOG_RATIO)
        kl = log_ratio.expm1() - log_ratio
    importance = (old - sampler).exp().clamp(max=settings.importance_cap)
    return StepLosses(importance * (loss + settings.kl * kl), clipped, kl.detach())


# Keeps exp() finite in fp32.
_LARGEST_LOG_RATIO = 20.0
