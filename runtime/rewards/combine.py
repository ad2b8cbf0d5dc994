"""Joins several rewards' scores into one per sample."""

from collections.abc import Sequence
from typing import Protocol

from runtime.trajectory import Score


class Part(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def weight(self) -> float: ...


def combine(settings: Sequence[Part], scores: Sequence[Sequence[Score]]) -> list[Score]:
    """Sums `scores[reward][sample]` over the rewards, weighted. One failed part fails the sample.

    Details hold each part's unweighted reward as `name/reward`, and its own details as `name/key`,
    so that no name can take the place of one of the run's own figures.
    """
    return [_combine_parts(settings, parts) for parts in zip(*scores, strict=True)]


def _combine_parts(settings: Sequence[Part], parts: Sequence[Score]) -> Score:
    total = 0.0
    failures = []
    details: dict[str, float | str] = {}
    for reward, part in zip(settings, parts, strict=True):
        if part.reward is None:
            failures.append(f"{reward.name}: {part.failure}")
        else:
            total += reward.weight * part.reward
            details[f"{reward.name}/reward"] = part.reward
        details |= {f"{reward.name}/{key}": value for key, value in part.details.items()}
    return Score(None, "; ".join(failures), details) if failures else Score(total, None, details)
