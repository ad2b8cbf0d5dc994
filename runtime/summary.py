"""Turns scored groups into the lines of the run's logs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from runtime.trajectory import Group, Stop


def sample_lines(groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for group in groups:
        for index, (sample, score) in enumerate(zip(group.samples, group.scores, strict=True)):
            optional = {
                "text": sample.output.text,
                "media": sample.output.media,
                "messages": sample.output.messages,
                "failure": score.failure,
                "details": score.details or None,
            }
            yield {
                "step": group.step,
                "prompt_id": group.prompt.id,
                "sample": index,
                "reward": score.reward,
                "length": sample.length,
                "stop": sample.stop,
                "weight_version": int(sample.versions[0, 1]),
                "incarnation": int(sample.versions[0, 0]),
                **{key: value for key, value in optional.items() if value is not None},
            }


def summarise(groups: Sequence[Group]) -> dict[str, float]:
    """Needs at least one scored sample. Failed ones are counted, and in no reward's average."""
    samples = [sample for group in groups for sample in group.samples]
    scores = [score for group in groups for score in group.scores if score.reward is not None]
    details = defaultdict(list)
    for score in scores:
        for key, value in score.details.items():
            if not isinstance(value, str):
                details[key].append(value)
    summary = {
        "reward": fmean(score.reward for score in scores if score.reward is not None),
        "samples": len(samples),
        "reward_failures": len(samples) - len(scores),
        "length": fmean(sample.length for sample in samples),
        "truncated": fmean(sample.stop == Stop.TRUNCATED for sample in samples),
        **{key: fmean(values) for key, values in details.items()},
    }
    if asr := asr_name(details):
        summary |= _error_rates(asr, [score.details for score in scores])
    return summary


def asr_name(details: Iterable[str]) -> str | None:
    """Returns the name of the first reward that counts errors."""
    return next((key.removesuffix("/errors") for key in details if key.endswith("/errors")), None)


def _error_rates(asr: str, details: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """A corpus's rate is all errors over all units; the other is the mean of its utterances'."""
    by_language = defaultdict(list, {"": list(details)})
    for utterance in details:
        by_language[f"/{utterance[f'{asr}/language']}"].append(utterance)
    rates = {}
    for language, utterances in by_language.items():
        errors, units, each = (
            [utterance[f"{asr}/{key}"] for utterance in utterances]
            for key in ("errors", "units", "error_rate")
        )
        rates[f"error_rate{language}"] = sum(errors) / sum(units)
        rates[f"utterance_error_rate{language}"] = fmean(each)
    return rates
