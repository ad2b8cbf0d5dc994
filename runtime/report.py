"""Writes `report.html`: a run's curves and samples, in one page that needs no network."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from runtime.storage.logs import Line
from runtime.storage.run_folder import RunFolder

_MOST_POINTS, _MOST_PROMPTS = 300, 24
_TIMES = ("wait", "train", "refit", "checkpoint")
_TRAINING_CHARTS = {
    "Seconds a step": {"step": "seconds", **{part: f"{part}_seconds" for part in _TIMES}},
    "Gap between engine and trainer": {"mean": "logprob_gap", "p99": "logprob_gap_p99"},
    "Gradient norm": {"": "grad_norm"},
    "Entropy": {"": "entropy"},
    "KL to the start": {"": "kl"},
    "Length": {"": "length"},
    "Shares": {"clipped": "clipped", "truncated": "truncated"},
    "Staleness": {"": "staleness"},
    "No signal": {
        "failed": "reward_failures",
        "flat": "flat_groups",
        "replaced": "replaced_groups",
    },
}

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class _Chart:
    title: str
    series: dict[str, Points]

    @property
    def bounds(self) -> tuple[float, float, float]:
        """The last step, and the lowest and highest value shown."""
        steps, values = zip(*(p for points in self.series.values() for p in points), strict=True)
        low, high = min(0, *values), max(0, *values)
        return max(1, *steps), low, high if high > low else low + 1


def write_report(folder: RunFolder, name: str | None = None) -> None:
    metrics, evaluations = folder.metrics.lines(), folder.evaluations.lines()
    charts = [
        _Chart(title, {"training": _points(metrics, key), "held out": _points(evaluations, key)})
        for title, key in (("Reward", "reward"), ("Error rate", "error_rate"))
    ] + [
        _Chart(title, {name: _points(metrics, key) for name, key in keys.items()})
        for title, keys in _TRAINING_CHARTS.items()
    ]
    parts = [key for key in (metrics[-1] if metrics else ()) if key.endswith("/reward")]
    if len(parts) > 1:
        each = {key.removesuffix("/reward"): _points(metrics, key) for key in parts}
        charts.insert(1, _Chart("Each reward", each))
    compared = evaluations[:1] + evaluations[1:][-1:]
    columns = [_first_samples(folder, line["step"]) for line in compared]
    template = Path(__file__).with_suffix(".html.jinja").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        name=name or folder.path.name,
        steps=len(metrics),
        charts=[chart for chart in charts if any(chart.series.values())],
        compared=compared,
        figures=_figures(compared[-1] if compared else {}),
        rows=list(zip(*columns, strict=False)),
    )
    folder.desk.write_file(folder.path / "report.html", page.encode())


def _figures(evaluation: Line) -> dict[str, str]:
    """The headline figures' keys, and what they are called."""
    figures = {"reward": "Held-out reward", "error_rate": "Error rate"}
    languages = [key for key in evaluation if key.startswith("error_rate/")]
    if len(languages) > 1:
        figures |= {key: f"Error rate in {key.partition('/')[2]}" for key in languages}
    return {key: label for key, label in figures.items() if key in evaluation}


def _points(lines: Sequence[Line], key: str) -> Points:
    """Averages neighbouring steps when there are more than a chart can show."""
    points = [(line["step"], line[key]) for line in lines if key in line]
    size = len(points) // _MOST_POINTS + 1
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in run), fmean(y for _, y in run)) for run in runs]


def _first_samples(folder: RunFolder, step: int) -> list[Any]:
    samples = folder.judged(step).lines()
    return [sample for sample in samples if sample["sample"] == 0][:_MOST_PROMPTS]
