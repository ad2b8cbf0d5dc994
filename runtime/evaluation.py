"""How far an evaluation differs from the base's, with an interval from resampling the prompts."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from runtime.storage.logs import Line
from runtime.summary import asr_name

_RESAMPLES, _COVERAGE = 2000, 0.95
_Fraction = Callable[[Line], tuple[float, float]]


def changes(base: Sequence[Line], trained: Sequence[Line]) -> dict[str, float]:
    """Takes both evaluations' samples. Only prompts that both have scored are compared."""
    figures: dict[str, _Fraction] = {"reward": lambda line: (line["reward"], 1)}
    base, trained = ([s for s in lines if s["reward"] is not None] for lines in (base, trained))
    names = {asr_name(line.get("details", {})) for line in (*base, *trained)}
    if len(names) == 1 and (asr := names.pop()):
        figures["error_rate"] = lambda s: (
            s["details"][f"{asr}/errors"],
            s["details"][f"{asr}/units"],
        )
    result: dict[str, float] = {}
    for name, fraction in figures.items():
        before, after = _by_prompt(base, fraction), _by_prompt(trained, fraction)
        if pairs := [(before[prompt], after[prompt]) for prompt in before if prompt in after]:
            keys = (f"{name}_change{suffix}" for suffix in ("", "_low", "_high"))
            result |= zip(keys, _bootstrap(np.array(pairs)), strict=True)
    return result


def _by_prompt(lines: Sequence[Line], fraction: _Fraction) -> dict[int, np.ndarray]:
    sums: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(2))
    for line in lines:
        sums[line["prompt_id"]] += fraction(line)
    return sums


def _bootstrap(pairs: np.ndarray) -> list[float]:
    """`pairs` is [prompts, before and after, numerator and denominator]."""

    def change(chosen: np.ndarray) -> float:
        numerators, denominators = chosen.sum(axis=0).T
        before, after = numerators / denominators
        return float(after - before)

    random, count = np.random.default_rng(0), len(pairs)
    resampled = [change(pairs[random.integers(count, size=count)]) for _ in range(_RESAMPLES)]
    tail = (1 - _COVERAGE) / 2
    return [change(pairs), *map(float, np.quantile(resampled, [tail, 1 - tail]))]
